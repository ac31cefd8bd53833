"""The program behind a `Keeper`: starts processes on request, and at the end kills all that descend from them.

It is a child subreaper, so orphans become its children however they detach. Being its descendant is the only thing
that gets a process killed. It is run by path and imports nothing of ours, which keeps it small and quick.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from typing import Any

import psutil

PR_SET_CHILD_SUBREAPER = 36


def remove_tree(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.exists(folder):  # An ordinary user can't empty a folder that a job or a test made read-only.
        subprocess.run(["chmod", "-R", "u+rwX", folder], stderr=subprocess.DEVNULL, check=False)
        shutil.rmtree(folder, ignore_errors=True)


class Reaper:
    def __init__(self) -> None:
        self.children: dict[int, subprocess.Popen[bytes]] = {}

    def spawn(self, command: list[str], env: dict[str, str], cwd: str, stdout: str, stderr: str) -> int:
        with open(stdout, "ab") as output, open(stderr, "ab") as errors:
            child = subprocess.Popen(
                command,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                umask=0o022,
                start_new_session=True,
            )
        self.children[child.pid] = child
        return child.pid

    def poll(self, pid: int) -> int | None:
        return self.children[pid].poll()

    def signal(self, pid: int, number: int) -> None:
        self.children[pid].send_signal(number)

    def reap(self) -> bool:
        """Collects the dead, and says whether any child is left."""
        try:
            while dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                child = self.children.get(dead.si_pid)
                if child and child.returncode is None:
                    child.wait()
                else:
                    os.waitpid(dead.si_pid, 0)
        except ChildProcessError:
            return False
        return True

    def kill_all(self) -> None:
        while self.reap():
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.005)

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            return {"id": request["id"], "result": getattr(self, request["method"])(**request["arguments"])}
        except OSError as error:
            return {"id": request["id"], "error": str(error)}

    def serve(self, owner: int) -> bool:
        """Returns whether the owner said goodbye. A fork of the owner can hold the pipe open, so watch its id too."""
        unread = b""
        while os.getppid() == owner:
            self.reap()
            if not select.select([0], [], [], 0.25)[0]:
                continue
            if not (received := os.read(0, 65536)):
                break
            *lines, unread = (unread + received).split(b"\n")
            for line in lines:
                if not line:
                    return True
                with contextlib.suppress(BrokenPipeError):
                    os.write(1, json.dumps(self.answer(json.loads(line))).encode() + b"\n")
        return False


def main(owner: int, folder: str, reaper: Reaper) -> None:
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        sys.exit("this kernel has no child subreapers")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, children don't inherit a handler.
    if not folder:
        if reaper.serve(owner):
            reaper.kill_all()
        return
    lock = os.open(folder, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_SH)
    dismissed = False
    try:
        dismissed = reaper.serve(owner)
    finally:
        reaper.kill_all()
        if not dismissed:
            fcntl.flock(lock, fcntl.LOCK_UN)
            fcntl.flock(lock, fcntl.LOCK_EX)  # Granted once the folder's other reapers have killed theirs too.
            remove_tree(folder)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], Reaper())
