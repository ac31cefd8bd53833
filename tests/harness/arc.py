"""An access point that serves ARC jobs too, and waiting for an ARC CE to look a certain way."""

from gridmanager_sandbox import wait_for
from tests.harness.desk import ID, AccessPoint
from tests.harness.queues import PATIENCE

TOKEN, PROXY = "scitokens_file = token\n", "x509userproxy = proxy\n"
BOTH_TYPES = ["condor", "arc"]


class ArcPoint(AccessPoint):
    """Its owner has a `token` and a `proxy`. Jobs name the token, unless their lines name a credential."""

    def __init__(self, box, pool=None, **settings):
        super().__init__(box, pool, grid_types=BOTH_TYPES, **settings)
        self.token = box.token(self.folder / "token", self.owner)
        self.proxy = box.proxy(self.folder / "proxy", self.owner)

    def description(self, site, lines="", name=ID, codes="0"):
        credential = "" if "scitokens_file" in lines or "x509userproxy" in lines else TOKEN
        return super().description(site, f"transfer_output_files = {name}.result\n{credential}{lines}", name, codes)

    def copy(self, job):
        def look():
            return self.pool.run("condor_q", job, "-af", "GridJobId").split()[2:]

        return wait_for(look, f"job {job} to be submitted", PATIENCE)[0]

    def wait_started(self, *jobs):
        wait_for(lambda: set(jobs) <= set(self.starts()), f"{jobs} to start", PATIENCE)


def wait_cleaned(site):
    wait_for(lambda: not site.jobs(), f"{site.name} to have no jobs", PATIENCE)
