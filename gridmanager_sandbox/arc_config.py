"""The configuration of a sandbox's ARC CE: arc.conf, and what Debian's start scripts would derive from it.

Those scripts are not used, because they listen on every address.
"""

import grp
import pwd
from dataclasses import dataclass
from pathlib import Path

from gridmanager_sandbox.arc_install import HELPERS
from gridmanager_sandbox.certificates import distinguished_name
from gridmanager_sandbox.host import LOOPBACK, current_user, owners
from gridmanager_sandbox.tokens import AUDIENCE

QUEUES = ("main", "long")  # The first is the default.
RUNTIME_ENVIRONMENT = "ENV/SANDBOX"
RUNTIME_SCRIPT = "export SANDBOX_RTE=yes\n"
WEB_PLUGINS = ("mcctcp", "mcctls", "mcchttp", "mccsoap", "arex", "arcshc", "arcshclegacy", "arcshcotokens")


@dataclass(frozen=True)
class ArcConfig:
    usr: Path
    folder: Path
    ca_dir: Path
    port: int
    slots: int
    info_period: float
    quick: bool
    issuer: str
    slurm_bin: Path | None  # Without it, jobs are forked.

    @property
    def url(self) -> str:
        return f"https://localhost:{self.port}/arex"

    @property
    def host_file(self) -> Path:
        return self.folder / "host.pem"

    @property
    def parsed(self) -> Path:
        """arc.conf with the defaults filled in, which is what the daemons read."""
        return self.folder / "arc.cfg"

    def environment(self) -> dict[str, str]:
        return {
            "PATH": f"{self.usr / HELPERS}:/usr/bin:/bin",
            "HOME": f"{self.folder}/tmp",
            "TMPDIR": f"{self.folder}/tmp",
            "HOSTNAME": "localhost",
            "ARC_LOCATION": str(self.usr),
            "ARC_CONFIG": str(self.parsed),
            "PYTHONPATH": f"{self.usr}/lib/python3/dist-packages",
            "X509_CERT_DIR": str(self.ca_dir),
            "X509_CERT_POLICY": "grid",
            "X509_USER_CERT": str(self.host_file),
            "X509_USER_KEY": str(self.host_file),
            "SANDBOX_CONTROL": f"{self.folder}/control" if self.quick else "",
        }

    def arc_conf(self) -> str:
        folder = self.folder
        blocks = {
            "common": [
                "hostname = localhost",
                f"x509_host_cert = {self.host_file}",
                f"x509_host_key = {self.host_file}",
                f"x509_cert_dir = {self.ca_dir}",
            ],
            **{
                f"authgroup:{owner}": [
                    f"subject = {distinguished_name(owner)}",
                    f"authtokens = {owner} {self.issuer} {AUDIENCE} * *",
                ]
                for owner in owners()
            },
            "mapping": [f"map_to_user = {owner} {owner}:{_group(owner)}" for owner in owners()],
            "lrms": [*self._batch_system(), "nodename = /bin/echo localhost"],
            "arex": [
                f"user = {current_user()}",
                f"controldir = {folder}/control",
                f"sessiondir = {folder}/session",
                f"tmpdir = {folder}/tmp",
                f"logfile = {folder}/log/manager.log",
                f"joblog = {folder}/log/jobs.log",
                f"helperlog = {folder}/log/scan.log",
                f"pidfile = {folder}/manager.pid",
                f"maxjobs = -1 {self.slots} -1 -1 -1",
                *["wakeupperiod = 1"] * self.quick,
            ],
            "arex/ws": [f"wsurl = {self.url}", f"logfile = {folder}/log/web.log", f"pidfile = {folder}/web.pid"],
            "arex/ws/jobs": [f"allowaccess = {owner}" for owner in owners()],
            "infosys": [f"logfile = {folder}/log/information.log"],
            "infosys/glue2": ["admindomain_name = sandbox"],
            "infosys/cluster": [],
            **{f"queue:{queue}": [] for queue in QUEUES},
        }
        return "".join("\n".join([f"[{name}]", *lines, ""]) for name, lines in blocks.items())

    def _batch_system(self) -> list[str]:
        if self.slurm_bin is None:
            return [f"lrms = fork {QUEUES[0]}"]
        tools = [f"slurm_bin_path = {self.slurm_bin}", "slurm_use_sacct = no"]
        return [f"lrms = slurm {QUEUES[0]}", *tools, *["slurm_wakeupperiod = 1"] * self.quick]

    def manager_xml(self) -> str:
        """For the daemon that moves jobs through their states, and runs the information provider."""
        tenths = max(1, round(10 * self.info_period))
        service = self._service(f"<InfoproviderWakeupPeriod>{tenths}</InfoproviderWakeupPeriod>")
        return self._daemon("manager", ("arex",), service)

    def web_xml(self) -> str:
        """For the daemon that clients talk to."""
        file = f"<ConfigFile>{self.parsed}</ConfigFile>"
        mapping = f"""
            <SecHandler name="arclegacy.map" event="incoming">
              <ConfigBlock>{file}<BlockName>mapping</BlockName></ConfigBlock>
            </SecHandler>"""
        chain = f"""
            <Component name="tcp.service" id="tcp">
              <next id="tls"/>
              <Listen>
                <Interface>{LOOPBACK}</Interface><Port>{self.port}</Port><Version>4</Version>
                <NoDelay>{int(self.quick)}</NoDelay>
              </Listen>
            </Component>
            <Component name="tls.service" id="tls">
              <next id="http"/>
              <CertificatePath>{self.host_file}</CertificatePath>
              <KeyPath>{self.host_file}</KeyPath>
              <CACertificatesDir>{self.ca_dir}</CACertificatesDir>
              <ClientAuthn>false</ClientAuthn>
            </Component>
            <Component name="http.service" id="http">
              <next id="soap">POST</next>
              <next id="plexer"/>
              <SecHandler name="otokens.handler" event="incoming"/>
              <SecHandler name="arclegacy.handler" event="incoming">{file}</SecHandler>
            </Component>
            <Component name="soap.service" id="soap">
              <next id="plexer"/>
              <ContinueNonSOAP>true</ContinueNonSOAP>
            </Component>
            <Plexer name="plexer.service" id="plexer"><next id="a-rex">^/arex</next></Plexer>"""
        return self._daemon("web", WEB_PLUGINS, chain + self._service(f"{mapping}<gmrun>none</gmrun>"))

    def _service(self, own: str) -> str:
        shared = f"<endpoint>{self.url}</endpoint><gmconfig>{self.parsed}</gmconfig>"
        return f'<Service name="a-rex" id="a-rex">{shared}{own}</Service>'

    def _daemon(self, name: str, plugins: tuple[str, ...], chain: str) -> str:
        return f"""<ArcConfig xmlns="http://www.nordugrid.org/schemas/ArcConfig/2007">
            <Server>
              <PidFile>{self.folder}/{name}.pid</PidFile>
              <Logger><File>{self.folder}/log/{name}.log</File><Level>INFO</Level></Logger>
            </Server>
            <ModuleManager><Path>{self.usr}/lib/arc</Path></ModuleManager>
            {"".join(f"<Plugins><Name>{plugin}</Name></Plugins>" for plugin in plugins)}
            <Chain>{chain}</Chain>
            </ArcConfig>"""


def _group(account: str) -> str:
    return grp.getgrgid(pwd.getpwnam(account).pw_gid).gr_name
