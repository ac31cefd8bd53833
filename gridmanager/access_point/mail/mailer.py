"""Hands a letter to the program that HTCondor's SENDMAIL or MAIL names, as HTCondor's account and never as root."""

import contextlib
import os
import pwd
import shutil
import signal
import subprocess
from pathlib import Path

from gridmanager.access_point.condor_account import condor_account
from gridmanager.access_point.requests import Letter, SendMail
from gridmanager.bindings.configuration import configured
from gridmanager.core.failures import clipped
from gridmanager.core.text import printable

PATH = "/usr/bin:/bin:/usr/sbin:/sbin"


def send(request: SendMail) -> str | None:
    """Returns why it failed."""
    if not request.letter.recipients:
        return "neither notify_user nor the owner's name makes an address"
    if (account := _sender(request.owner)) is None:
        return "there is no account but root to send it as"
    command, message = _command(request.letter)
    if not command:
        return "neither SENDMAIL nor MAIL names a program"
    try:
        return _run(command, message.encode(errors="replace"), account, request.seconds)
    except OSError as error:
        return clipped(f"{command[0]}: {error.strerror}")


def _sender(owner: str) -> pwd.struct_passwd | None:
    if os.geteuid() != 0:
        return pwd.getpwuid(os.geteuid())
    account = condor_account()
    if account is None or account.pw_uid == 0:
        with contextlib.suppress(KeyError):
            account = pwd.getpwnam(owner)
    return account if account and account.pw_uid else None


def _command(letter: Letter) -> tuple[list[str], str]:
    sendmail, mail, sender = (str(configured(name) or "") for name in ("SENDMAIL", "MAIL", "MAIL_FROM"))
    if program := sendmail if os.path.isabs(sendmail) else sendmail and shutil.which(sendmail, path=PATH):
        headers = [
            *([f"From: {printable(sender)}"] if sender else []),
            f"Subject: {letter.subject}",
            "To: " + ",\n ".join(letter.recipients),
            "Auto-Submitted: auto-generated",
            "MIME-Version: 1.0",
            "Content-Type: text/plain; charset=utf-8",
            "Content-Transfer-Encoding: 8bit",
        ]
        return [program, "-t", "-i"], "\n".join([*headers, "", letter.body])
    options = ["-s", letter.subject, *(["-r", sender] if sender else [])]
    return [mail, *options, *letter.recipients] if mail else [], letter.body


def _outside_our_unit(account: pwd.struct_passwd, seconds: float) -> list[str]:
    """The start of a command that has systemd run the mailer, if it could not work as our own child.

    Postfix, Exim and sendmail queue mail through a setgid or setuid program, which NoNewPrivileges rules out. They
    also need capabilities that our unit lacks. Delivery may go on after the mailer has exited, hence the KillMode.
    """
    is_confined = "NoNewPrivs:\t1" in Path("/proc/self/status").read_text(errors="replace")
    is_service = os.geteuid() == 0 and os.path.isdir("/run/systemd/system")
    if not (is_confined and is_service and (program := shutil.which("systemd-run", path=PATH))):
        return []
    properties = (f"RuntimeMaxSec={seconds:.0f}", "TimeoutStopSec=2", "KillMode=process", "UMask=0022")
    return [
        *(program, "--quiet", "--collect", "--wait", "--pipe", "--description=Mail about an HTCondor job"),
        *(f"--uid={account.pw_uid}", f"--gid={account.pw_gid}", "--setenv=LANG=C.UTF-8"),
        *(f"--property={each}" for each in properties),
        "--",
    ]


def _run(command: list[str], message: bytes, account: pwd.struct_passwd, seconds: float) -> str | None:
    """With files in place of pipes, it has the whole letter even if we die, and nothing waits for its children."""
    outside = _outside_our_unit(account, seconds)
    changes_user = os.geteuid() == 0 and not outside
    names = {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name}
    with open(os.memfd_create("letter"), "w+b") as letter, open(os.memfd_create("said"), "w+b") as said:
        letter.write(message)
        letter.seek(0)
        process = subprocess.Popen(
            [*outside, *command],
            stdin=letter,
            stdout=said,
            stderr=said,
            cwd="/",
            env={"PATH": PATH, "LANG": "C.UTF-8", **names},
            user=account.pw_uid if changes_user else None,
            group=account.pw_gid if changes_user else None,
            extra_groups=os.getgrouplist(account.pw_name, account.pw_gid) if changes_user else None,
            start_new_session=True,
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return f"{command[0]} did not end within {seconds:g} s"
        words = os.pread(said.fileno(), 2000, 0).decode(errors="replace")
        return clipped(f"{command[0]} ended with status {status}: {words}".strip(": \n")) if status else None
