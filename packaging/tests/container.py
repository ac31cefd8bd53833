"""A throwaway Debian, booted under systemd in a container whose only network is its own loopback."""

import os
import re
import shutil
import subprocess
import textwrap
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from gridmanager_sandbox import STABLE, wait_for
from gridmanager_sandbox.install import _cache_folder, _mirror

CHECKOUT = Path(__file__).parents[2]
PACKAGES = "systemd-sysv dbus condor minicondor python3-venv man-db bash-completion zsh fish postfix"
NO_QUESTIONS = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}


def need(program, package):
    if not shutil.which(program):
        subprocess.run(["apt-get", "update", "-qq"], check=True)
        subprocess.run(["apt-get", "install", "-qq", "--no-install-recommends", package], env=NO_QUESTIONS, check=True)


def pristine_root():
    root = _cache_folder() / "debian-root"
    complete = root / "complete"
    if not complete.exists() or complete.read_text() != PACKAGES:
        need("debootstrap", "debootstrap")
        shutil.rmtree(root, ignore_errors=True)
        subprocess.run(["debootstrap", "--variant=minbase", STABLE, root, _mirror()], check=True)
        # This step has the host's network, so it must start no daemon.
        policy = root / "usr/sbin/policy-rc.d"
        policy.write_text("#!/bin/sh\nexit 101\n")
        policy.chmod(0o755)
        enter = ["unshare", "--mount", "--pid", "--fork", f"--mount-proc={root}/proc", "chroot", root]
        install = f"apt-get update -qq && apt-get install -qq --no-install-recommends {PACKAGES}"
        subprocess.run([*enter, "sh", "-c", install], env=NO_QUESTIONS, check=True)
        policy.unlink()
        complete.write_text(PACKAGES)
    return root


def documented(page, heading, number=0):
    """A block of commands, as it stands under that heading."""
    section = (CHECKOUT / page).read_text().split(f"# {heading}\n")[1]
    return textwrap.dedent(re.findall(r"```sh\n(.*?)^ *```", section, re.MULTILINE | re.DOTALL)[number])


class Host:
    def __init__(self, init):
        self._init = init

    def run(self, script, user=None, check=True):
        """In the user's home, with a login's environment. The first command that fails ends the script."""
        shell = ["bash", "-e", "-c", f"cd\n{script}"]
        command = ["nsenter", "--all", f"--target={self._init}", "runuser", "-u", user or "root", "--", *shell]
        environment = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}
        done = subprocess.run(command, env=environment, input="", capture_output=True, text=True, timeout=180)
        assert not check or done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done

    def out(self, script, user=None):
        return self.run(script, user).stdout.strip()

    def succeeds(self, script, user=None):
        return self.run(script, user, check=False).returncode == 0

    def wait(self, script, user=None, timeout=60):
        wait_for(lambda: self.succeeds(script, user), script, timeout)

    def copy(self, *files):
        for file in files:
            shutil.copy(file, f"/proc/{self._init}/root/root/")


@contextmanager
def booted(folder, files):
    """`files` are texts by path, which are in place when it boots."""
    assert os.geteuid() == 0, "Booting a container takes root."
    need("systemd-nspawn", "systemd-container")
    root, upper, work = (folder / name for name in ("root", "upper", "work"))
    for each in (root, upper, work):
        each.mkdir()
        each.chmod(0o755)
    layers = f"lowerdir={pristine_root()},upperdir={upper},workdir={work}"
    with ExitStack() as stack:
        subprocess.run(["mount", "-t", "overlay", "overlay", "-o", layers, root], check=True)
        stack.callback(subprocess.run, ["umount", root], check=True)
        for path, text in files.items():
            (root / path.lstrip("/")).write_text(text)
        options = ["--boot", "--private-network", "--register=no", "--link-journal=no", "--console=read-only"]
        if not Path("/run/systemd/system").exists():
            options.append("--keep-unit")
        console = stack.enter_context((folder / "console").open("w"))
        command = ["systemd-nspawn", *options, "--machine=ap", "--directory", root]
        container = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=console, stderr=console)
        stack.callback(container.wait)

        def init():
            assert container.poll() is None, (folder / "console").read_text()
            return next((each for each in psutil.Process(container.pid).children() if each.name() == "systemd"), None)

        first = wait_for(init, "the container's systemd")
        stack.callback(first.kill)  # The kernel then ends every process in the container.
        host = Host(first.pid)
        host.wait("systemctl is-active multi-user.target")
        yield host
