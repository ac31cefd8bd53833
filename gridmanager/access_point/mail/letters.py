"""Which mail a job is due, to whom, and what it says. Subjects and labels are HTCondor's, which mail filters match."""

import re
import socket
import time
from collections.abc import Iterator

from gridmanager.access_point.eventlog.fields import attribute_names, integer, words
from gridmanager.access_point.requests import Letter
from gridmanager.bindings.ads import Ad, job_id, number, source, text, value
from gridmanager.bindings.configuration import configured
from gridmanager.core.jobs import SCHEDD, Status
from gridmanager.core.text import printable

NEVER, ALWAYS, COMPLETE, ERROR, START = range(5)  # Values of JobNotification.
MOST_RECIPIENTS = 20
MOST_ATTRIBUTES = 50
LONGEST_LINE = 900  # Bytes. Mail servers refuse lines of 1,000.
_ASKED_FOR = (1, 3, 15, 16)  # Codes of holds by a person, by the job's own policy, and at submission.
# Nothing that a mailer could take for an option, a file, a command or a further header.
_ADDRESS = re.compile(r"\w[\w.+='-]{0,63}(@[A-Za-z0-9][A-Za-z0-9.-]{0,252})?", re.ASCII)


def is_wanted(ad: Ad) -> bool:
    return integer(ad, "JobNotification") != NEVER


def due(ad: Ad, now: float) -> Letter | None:
    """The letter that the job's present status calls for, from its whole ad."""
    wish, status = integer(ad, "JobNotification"), number(ad, "JobStatus")
    if wish == START:
        if status not in (Status.RUNNING, Status.COMPLETED):
            return None
        return _letter(ad, "start", " has started", ["", _line(f"has started on {text(ad, 'GridResource')}")])
    if status == Status.COMPLETED and wish != NEVER and (wish != ERROR or _has_failed(ad)):
        return _letter(ad, "end", "", [*_ending(ad, now), *_chosen_attributes(ad)])
    is_new_hold = status == Status.HELD and text(ad, "Managed") != SCHEDD
    if is_new_hold and wish in (ALWAYS, ERROR) and integer(ad, "HoldReasonCode") not in _ASKED_FOR:
        lines = ["", "is being put on hold.", "", _indented(text(ad, "HoldReason") or "")]
        return _letter(ad, f"hold:{number(ad, 'EnteredCurrentStatus')}", " put on hold", lines)
    return None


def _has_failed(ad: Ad) -> bool:
    return value(ad, "ExitBySignal") is True or integer(ad, "ExitCode") != integer(ad, "JobSuccessExitCode")


def _letter(ad: Ad, occasion: str, subject: str, lines: list[str]) -> Letter:
    asked = text(ad, "NotifyUser") or ""
    named = re.findall(r"<([^<>]*)>", asked) or words(asked)
    recipients = _addresses(ad, named)
    if len(recipients) < len(named):
        lines = [*lines, "", "Part of notify_user is no plain address, or is one too many:", _indented(asked)]
    host = _setting("FULL_HOSTNAME") or socket.gethostname()
    head = ["This is an automated email from the Condor system", f'on machine "{host}".  Do not reply.', ""]
    body = "\n".join([*head, *_identity(ad), *lines, "", "", *_signature(), ""])
    recipients = recipients or _addresses(ad, [text(ad, "Owner") or ""])
    return Letter(occasion, recipients, f"[Condor] Condor Job {job_id(ad)}{subject}", body)


def _addresses(ad: Ad, names: list[str]) -> list[str]:
    domain = _setting("EMAIL_DOMAIN") or text(ad, "UidDomain") or _setting("UID_DOMAIN")
    whole = (name if "@" in name or not domain else f"{name}@{domain}" for name in names[:MOST_RECIPIENTS])
    return list(filter(_ADDRESS.fullmatch, whole))


def _identity(ad: Ad) -> Iterator[str]:
    yield f"Condor job {job_id(ad)}"
    if command := text(ad, "Cmd"):
        yield _indented(f"{command} {text(ad, 'Arguments') or text(ad, 'Args') or ''}".rstrip())
    if batch := text(ad, "JobBatchName"):
        yield _indented(f"from batch {batch}")
    if folder := text(ad, "Iwd"):
        yield _indented(f"submitted from directory {folder}")


def _ending(ad: Ad, now: float) -> Iterator[str]:
    if value(ad, "ExitBySignal") is True:
        yield f"died on signal {integer(ad, 'ExitSignal')}"
    elif (code := number(ad, "ExitCode")) is not None:
        yield f"exited normally with status {code}"
    else:
        yield "exited in an unknown way"
    if value(ad, "JobCoreDumped") is True:
        yield "Core file generated"
    submitted, user, system = number(ad, "QDate") or 0, integer(ad, "RemoteUserCpu"), integer(ad, "RemoteSysCpu")
    total = integer(ad, "RemoteWallClockTime")
    yield from (
        *("", ""),
        f"Submitted at:        {time.ctime(submitted)}",
        f"Completed at:        {time.ctime(now)}",
        f"Real Time:           {_duration(int(now) - submitted)}",
        "",
        f"Virtual Image Size:  {integer(ad, 'ImageSize')} Kilobytes",
        "",
        "Statistics from last run:",
        f"Allocation/Run time:     {_duration(integer(ad, 'LastRemoteWallClockTime', total))}",
        f"Remote User CPU Time:    {_duration(user)}",
        f"Remote System CPU Time:  {_duration(system)}",
        f"Total Remote CPU Time:   {_duration(user + system)}",
        "",
        "Statistics totaled from all runs:",
        f"Allocation/Run time:     {_duration(total)}",
    )


def _duration(seconds: int) -> str:
    days, rest = divmod(max(seconds, 0), 86400)
    return f"{days:3}+{time.strftime('%H:%M:%S', time.gmtime(rest))}"


def _chosen_attributes(ad: Ad) -> list[str]:
    names = attribute_names(text(ad, "EmailAttributes"))[:MOST_ATTRIBUTES]
    written = {name.lower(): each for name, each in source(ad).items()} if names else {}
    lines = [_line(f"{name} = {written[name.lower()]}") for name in names if name.lower() in written]
    return ["", "", *lines] if lines else []


def _signature() -> list[str]:
    if own := _setting("EMAIL_SIGNATURE"):
        return [printable(own)]
    contact = _setting("CONDOR_SUPPORT_EMAIL") or _setting("CONDOR_ADMIN")
    return [_line(f"With questions about this message, write to the HTCondor administrator: {contact}")] * bool(contact)


def _line(words: str) -> str:
    return printable(words[:LONGEST_LINE]).encode()[:LONGEST_LINE].decode(errors="ignore")


def _indented(words: str) -> str:
    """A job's text never begins a line, where mail(1) would obey a `~` or end at a dot."""
    return f"\t{_line(words)}"


def _setting(name: str) -> str:
    return str(configured(name) or "")
