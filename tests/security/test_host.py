"""What any account can make on the service's host gives it no say over a service that runs as root."""

import asyncio
import contextlib
import ctypes
import json
import os
import pwd
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml

from gridmanager.access_point.eventlog.locks import lock_path, locked
from gridmanager.access_point.spool_lock import SpoolLock
from gridmanager.bindings import credentials
from gridmanager.report.log import Log
from gridmanager.service import exposure
from gridmanager.service.api import control
from gridmanager.service.api.protocol import SOCKET_NAME
from gridmanager.service.tasks import Tasks
from gridmanager_sandbox import CURRENT, STABLE, wait_for
from tests.harness.desk import Desk
from tests.harness.processes import STOCK, children, end
from tests.harness.queues import wait_ad
from tests.harness.services import manager, refused

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs several accounts")

USER = pwd.getpwnam("nobody")
AS_USER = {"user": USER.pw_uid, "group": USER.pw_gid, "extra_groups": []}
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
PR_GET_DUMPABLE, PR_SET_DUMPABLE = 3, 4
prctl = ctypes.CDLL(None).prctl


@pytest.fixture
def folder():
    """Root's, and others can look into it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)


def shell(path, mode=0o755):
    """With the setuid bit, and run by root, it is as sudo or passwd are once any account has started them."""
    Path(shutil.copy("/bin/sh", path)).chmod(mode)
    return path


@contextlib.contextmanager
def running(program, **options):
    with subprocess.Popen([program], **PIPES, **options) as process:
        process.stdin.write(b"echo ready\n")
        process.stdin.flush()
        assert process.stdout.readline() == b"ready\n"
        yield process


@contextlib.contextmanager
def acting_as(uid):
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)


@pytest.mark.parametrize("suite", [CURRENT, STABLE])
def test_only_the_schedds_own_gridmanagers_pause_manage_mode(box, suite, tmp_path):
    pool = box.pool("ap", suite=suite)
    desk = Desk(box, pool)
    [job] = desk.submit(SimpleNamespace(resource=f"condor nowhere 127.0.0.1:{box.port()}"))
    [real] = wait_for(lambda: children(pool.pid(), STOCK), "the stock gridmanager")
    program = shutil.copy("/bin/sleep", desk.folder / "condor_gridmanager")
    pool.submit(f"universe = scheduler\nexecutable = {program}\narguments = 600", desk.owner, desk.folder)
    wait_for(lambda: len(children(pool.pid(), STOCK)) == 2, "the job that is named like it")
    [named_job] = set(children(pool.pid(), STOCK)) - {real}
    service = manager(box, pool)
    wait_ad(pool, job, Managed="External")
    with (
        running(shell(box.workdir(desk.owner) / "condor_gridmanager"), env=pool.env, **AS_USER),
        running(shell(tmp_path / "condor_gridmanager", 0o4700), env=pool.env),
    ):
        assert f"`kill {real.pid}`" in refused(service, "check")
        real.suspend()  # Or it might leave by itself.
        end([psutil.Process(pool.pid()), named_job])
        wait_for(lambda: not pool.alive(), "the schedd to end")
        pool.revive()
        assert f"`kill {real.pid}`" in refused(service, "check")
        end([real])
        service.start()


def packaging(script, **env):
    functions = Path(__file__).parents[2] / "packaging" / "functions.sh"
    command = ["sh", "-c", f". {functions}; {script}"]
    return subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True).stdout.split()


def test_the_package_reads_no_configuration_as_root_that_an_account_chose(folder, tmp_path):
    """A configuration can run commands. Here the tool that would read it notes who ran it."""
    noted = folder / "noted"
    noted.touch()
    noted.chmod(0o666)
    (folder / "condor_config_val").write_text(f'#!/bin/sh\necho "$(id -u):$CONDOR_CONFIG" >> {noted}\nexit 1\n')
    (folder / "condor_config_val").chmod(0o755)
    plain, setuid = shell(folder / "condor_schedd"), shell(tmp_path / "condor_schedd", 0o4700)
    with (
        running(plain, env={"CONDOR_CONFIG": "roots"}) as roots,
        running(plain, env={"CONDOR_CONFIG": "own"}, **AS_USER) as own,
        running(setuid, env={"CONDOR_CONFIG": "chosen"}) as disguised,
    ):
        for each in (roots, own, disguised):
            packaging(f"at_schedd {each.pid} print_gridmanager", PATH=f"{folder}:{os.environ['PATH']}")
        assert noted.read_text().split() == ["0:roots", f"{USER.pw_uid}:own"]
        assert set(packaging(f"processes -P {os.getpid()} -x condor_schedd")) == {str(roots.pid), str(own.pid)}


LOCK = """
import fcntl, os, sys
spool = os.open(sys.argv[1], os.O_RDONLY)
os.set_inheritable(spool, True)
fcntl.lockf(spool, fcntl.LOCK_SH, 1)
os.setuid(int(sys.argv[2]))
os.execv(sys.argv[3], ["sh", "-c", "echo; read line"])
"""


@pytest.mark.parametrize(
    ("uid", "mode", "counts"),
    [(0, 0o755, True), (USER.pw_uid, 0o755, False), (0, 0o4700, False)],
    ids=["root", "an account", "an account's lock in a setuid program"],
)
def test_whose_lock_on_the_spool_counts(folder, uid, mode, counts):
    command = [sys.executable, "-c", LOCK, folder, str(uid), shell(folder / "program", mode)]
    with subprocess.Popen(command, **PIPES) as holder, contextlib.closing(SpoolLock(str(folder), True)) as lock:
        assert holder.stdout.readline() == b"\n"
        assert lock.managers() == [holder.pid] * counts


def test_a_lock_is_not_blamed_on_the_process_that_now_has_its_takers_id(folder, monkeypatch):
    """A lock can outlive its taker, and is then still listed under that id."""
    with contextlib.closing(SpoolLock(str(folder), True)) as lock, running("/bin/sh") as bystander:
        listed = Path("/proc/locks").read_text()
        listed += listed.replace(f" {os.getpid()} ", f" {bystander.pid} ")
        read = Path.read_text
        monkeypatch.setattr(
            Path, "read_text", lambda path, **how: listed if path.name == "locks" else read(path, **how)
        )
        assert lock.managers() == []


def test_a_manager_takes_one_lock(folder):
    with contextlib.closing(SpoolLock(str(folder), True)):
        assert Path("/proc/locks").read_text().count(f":{folder.stat().st_ino} ") == 1


def command(folder, *arguments, **settings):
    """Runs one that needs no schedd to get as far as it must."""
    config = folder / "settings.yaml"
    config.write_text(yaml.safe_dump(json.loads(json.dumps({"state_dir": folder / "state", **settings}, default=str))))
    return subprocess.run(
        [sys.executable, "-m", "gridmanager", *arguments, "--config", config],
        env={**os.environ, "CONDOR_CONFIG": "ONLY_ENV", "_CONDOR_SCHEDD_ADDRESS_FILE": str(folder / "none")},
        capture_output=True,
        text=True,
        timeout=10,
    )


@pytest.mark.parametrize("setting", ["state_dir", "log.file", "hooks", "the settings file"])
def test_root_refuses_what_another_account_can_change_and_check_says_so(folder, setting):
    theirs = folder / ("settings.yaml" if setting == "the settings file" else "theirs")
    theirs.touch() if theirs.suffix else theirs.mkdir()
    os.chown(theirs, USER.pw_uid, -1)
    settings = {
        "state_dir": {"state_dir": theirs / "state"},
        "log.file": {"log": {"file": theirs / "logs" / "log"}},
        "hooks": {"hooks": [{"events": ["started"], "command": [theirs / "hook"]}]},
    }.get(setting, {})
    for arguments in (["run"], ["check"] if setting == "state_dir" else ["check", "--reload"]):
        done = command(folder, *arguments, **settings)
        assert done.returncode >= 2
        assert f"{setting}: " in done.stderr
        assert f"{theirs} belongs to nobody" in done.stderr
    assert theirs.is_file() or not list(theirs.iterdir())


@pytest.mark.parametrize(
    ("script", "flaw"),
    [
        ("true", None),
        ("chmod 1777 .", None),
        ("chmod 1777 . && mkdir state && touch state/history.db", None),
        ("mkdir -p state/other && chown nobody state/other", None),
        ("mkdir real && ln -s real state", None),
        ("ln -s state state", None),
        ("chmod 777 .", "other accounts can write to {}, "),
        ("mkdir -m 775 state", "other accounts can write to {}/state, "),
        ("mkdir -m 1777 state", "other accounts can write to {}/state, "),
        ("mkdir -m 1777 real && ln -s real state", "other accounts can write to {}/real, "),
        ("mkdir state && install -m 666 /dev/null state/lock", "other accounts can write to {}/state/lock, "),
        ("mkdir state && install -o nobody /dev/null state/history.db", "{}/state/history.db belongs to nobody"),
        ("chmod 1777 . && mkdir real && ln -s real state && chown -h nobody state", "{}/state belongs to nobody"),
        ("mkdir -p home/real && chown nobody home && ln -s home/real state", "{}/home belongs to nobody"),
    ],
)
def test_which_state_folders_root_relies_on(folder, script, flaw):
    subprocess.run(script, shell=True, cwd=folder, check=True, umask=0o022)
    found = exposure.of_state(folder / "state")
    assert [flaw and flaw.format(folder) in each for each in found] == [True] * bool(flaw)


def test_a_log_or_a_hook_that_anyone_could_make_first_is_refused(folder):
    folder.chmod(0o1777)
    hooks = [SimpleNamespace(command=[str(folder / "hook")]), SimpleNamespace(command=["true"])]
    found = exposure.of_settings(SimpleNamespace(hooks=hooks, log=SimpleNamespace(file=folder / "log")), None)
    assert [each.partition(",")[0] for each in found] == [
        f"{setting}: other accounts can write to {folder}" for setting in ("log.file", "hooks")
    ]


def test_others_cant_read_the_log_which_has_what_hooks_say(folder):
    log = Log()
    log.configure("info", "text", folder / "log")
    log.close()
    assert (folder / "log").stat().st_mode & 0o007 == 0


def test_others_arent_shown_what_was_wrong_with_the_settings():
    event = {"event": "reload_failed", "reason": "hooks: 'curl https://hooks.example.org/secret' is not a list"}
    assert json.loads(control._public(json.dumps(event).encode())) == {**event, "reason": ""}


def test_many_accounts_together_cant_use_up_the_sockets_of_the_service(folder, monkeypatch):
    """One account can have thousands of ids, for its containers."""
    monkeypatch.setattr(control, "CONNECTIONS_OF_ALL_USERS", 3)

    async def connect(uid):
        connection = socket.socket(socket.AF_UNIX)
        with acting_as(uid):
            connection.connect(str(folder / SOCKET_NAME))
        return await asyncio.open_unix_connection(sock=connection)

    async def ask(reader, writer):
        writer.write(b'{"command": "status"}\n')
        with contextlib.closing(writer):
            return json.loads(await reader.readline())

    async def main():
        queries = SimpleNamespace(status=lambda request: asyncio.sleep(0, "fine"))
        failures = SimpleNamespace(add_to_status=lambda status, caller: asyncio.sleep(0, status))
        server = control.ControlSocket(queries, None, None, None, failures, None, None, Tasks(print))
        await server.open(folder)
        idle = [await connect(uid) for uid in (60001, 60002, 60003)]
        assert await ask(*await connect(0)) == {"result": "fine"}
        assert "connections open already" in (await ask(*await connect(60004))).get("error", "")
        assert [await ask(*each) for each in idle] == [{"result": "fine"}] * 3
        server.close()

    asyncio.run(asyncio.wait_for(main(), 30))


@contextlib.contextmanager
def users_daemon(state):
    """Yields the requests that it gets."""
    requests = []

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection, connection.makefile("rb") as lines:
                    if line := lines.readline():
                        requests.append(json.loads(line)["command"])
                        connection.sendall(b'{"result":[]}\n')

    with socket.socket(socket.AF_UNIX) as listener:
        with acting_as(USER.pw_uid):
            listener.bind(str(state / SOCKET_NAME))
            listener.listen()
        server = threading.Thread(target=serve)
        server.start()
        try:
            yield requests
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            server.join()


def test_commands_dont_take_an_account_for_the_service_of_a_folder_that_isnt_its_own(folder):
    (state := folder / "state").mkdir()
    state.chmod(0o1777)
    with users_daemon(state) as requests:
        done = command(folder, "drain", "ce.example.org")
        assert (done.returncode, requests) == (3, [])
        assert f"uid {USER.pw_uid}" in done.stderr
        os.chown(state, USER.pw_uid, -1)
        assert (command(folder, "downtimes").returncode, requests) == (0, ["downtimes"])


def test_an_accounts_service_cant_tell_root_whose_credential_to_show_where(folder):
    (state := folder / "state").mkdir()
    os.chown(state, USER.pw_uid, -1)
    with users_daemon(state) as requests:
        done = command(folder, "diagnose", "site")
    assert requests == []
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_link_among_the_lock_files_leads_no_owner_to_make_files_elsewhere(folder, level):
    log, private = folder / "events.log", folder / "private"
    private.mkdir()
    link = Path(lock_path(str(folder / "locks"), str(log))).parents[level]
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(private)
    os.lchown(link, USER.pw_uid, -1)
    with log.open("w") as file, locked(file.fileno(), str(log), str(folder / "locks")):
        assert list(private.iterdir()) == []


def in_a_child(work):
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(writing, json.dumps(work()).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as answer:
        text = answer.read()
    os.waitpid(pid, 0)
    return json.loads(text)


@pytest.mark.parametrize("service", [0, 60001], ids=["root", "another account"])
def test_the_services_credentials_dont_reach_an_owners_child(monkeypatch, service):
    own = ["BEARER_TOKEN", "BEARER_TOKEN_FILE", "XDG_RUNTIME_DIR", "KRB5CCNAME", "KRB5_CLIENT_KTNAME"]
    own += ["X509_USER_PROXY", "X509_USER_CERT", "X509_USER_KEY", "CONDOR_PRIVATE_INHERIT"]
    shared = ["X509_CERT_DIR", "KRB5_CONFIG", "CONDOR_CONFIG"]
    for name in own + shared:
        monkeypatch.setenv(name, "set")
    getenv = ctypes.CDLL(None).getenv

    def seen_by_libraries():
        os.setuid(service)
        credentials.become(USER.pw_name)
        return [name for name in own + shared if getenv(name.encode())]

    assert in_a_child(seen_by_libraries) == shared


def test_an_owner_can_at_no_moment_trace_its_child(monkeypatch):
    setresuid, open_moments = os.setresuid, []

    def as_with_suid_dumpable(*ids):
        """With fs.suid_dumpable = 1, which is the whole host's, a new effective id makes a process traceable."""
        before = os.geteuid()
        setresuid(*ids)
        if os.geteuid() != before:
            prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)
        if set(os.getresuid()) == {USER.pw_uid} and prctl(PR_GET_DUMPABLE):
            open_moments.append(ids)

    def become():
        credentials.become(USER.pw_name)
        return os.getresuid(), prctl(PR_GET_DUMPABLE), open_moments

    monkeypatch.setattr(os, "setresuid", as_with_suid_dumpable)
    assert in_a_child(become) == [[USER.pw_uid] * 3, 0, []]


@pytest.mark.parametrize(
    "plant", ["true", "ln -s ../precious log", "ln ../precious log", "install -o games /dev/null log"]
)
def test_a_log_in_another_accounts_folder_leads_nowhere_else(folder, plant):
    (logs := folder / "logs").mkdir()
    os.chown(logs, USER.pw_uid, -1)
    (folder / "precious").touch()
    subprocess.run(plant, shell=True, cwd=logs, check=True)
    assert not exposure.of_settings(SimpleNamespace(hooks=[], log=SimpleNamespace(file=logs / "log")), None)
    with contextlib.nullcontext() if plant == "true" else pytest.raises(OSError), contextlib.closing(Log()) as log:
        log.configure("info", "text", logs / "log", False)
