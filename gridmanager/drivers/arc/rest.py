"""The calls of ARC's REST interface. Their replies are checked here, and nowhere else."""

import contextlib
import re
from collections.abc import Collection
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import msgspec

from gridmanager.core.causes import node_name
from gridmanager.core.failures import CallError, Cause, Failure, clipped
from gridmanager.drivers.arc.connection import Connection, HttpError
from gridmanager.drivers.arc.names import REMOTE_ID

T = TypeVar("T")

IDS_AT_ONCE = 2000  # A-REX reads no more than a megabyte of ids, and ignores the rest.
_ONLY_AN_EXIT_CODE = re.compile(r"LRMS error: \(-?\d+\)( Job (failed|finished)( with .*exit code.*)?)?\W*", re.I)
_FILE_NAME = re.compile(r"(?:\\.|[^\\ ])+")


class Row(msgspec.Struct):
    """What a reply says of one job."""

    code: str = msgspec.field(default="", name="status-code")
    id: str = ""
    reason: str = ""
    state: str = ""
    info_document: dict[str, Any] | str = ""
    delegation_id: list[str] | str = []


class _Id(msgspec.Struct):
    id: str


class _Rows(msgspec.Struct):
    """ARC 6 puts no list around a single item."""

    job: list[Row] | Row = []


class Folder(msgspec.Struct):
    file: list[str] | str = []
    dir: list[str] | str = []


class Info(NamedTuple):
    """Only what has been through the site's information system is `proven`, and has more than a `site_status`."""

    site_status: str
    proven: bool
    failed_in: str
    name: str | None
    error: str | None
    exit_code: int | None
    wall: int
    cpu: int
    submitted: int | None
    started: int | None
    node: str | None = None
    slots: int = 1

    @property
    def diagnosis(self) -> str | None:
        """Its error, unless that says no more than its exit code."""
        return None if _ONLY_AN_EXIT_CODE.fullmatch(self.error or "") else self.error


def listed(found: list[T] | T) -> list[T]:
    return found if isinstance(found, list) else [found]


def decoded(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data.decode(errors="replace") or "{}", type=kind)
    except (msgspec.DecodeError, RecursionError):
        raise CallError(Failure(Cause.CUT_SHORT, "the reply is not ARC's JSON")) from None


def session_path(remote_id: str, name: str) -> str:
    return f"/jobs/{remote_id}/session/{quote(name, errors='surrogateescape')}"


class Rest:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def listing(self, states: Collection[str] = ()) -> dict[str, str]:
        """It may miss jobs. With `states`, it gives each job's, and those come from no cache."""
        rows = decoded(self.connection.ask("GET", f"/jobs?state={','.join(states)}" if states else "/jobs"), _Rows).job
        return {row.id: row.state for row in listed(rows) if REMOTE_ID.fullmatch(row.id)}

    def submit(self, descriptions: list[bytes]) -> list[Row]:
        content = b"<ActivityDescriptions>%b</ActivityDescriptions>" % b"".join(descriptions)
        reply = self.connection.ask("POST", "/jobs?action=new", "application/xml", content=content)
        rows = listed(decoded(reply, _Rows).job)
        if len(rows) != len(descriptions) or not all(REMOTE_ID.fullmatch(row.id) for row in rows if row.code == "201"):
            said = f": {rows[0].reason}" if rows else ""
            raise CallError(Failure(Cause.REJECTED, clipped(f"the site's reply does not fit the submission{said}")))
        return rows

    def act(self, action: str, remote_ids: Collection[str]) -> list[Row]:
        """Leaves out just those jobs of which the site says that it has none. Silence about a job is a failure."""
        rest, found = iter(remote_ids), []
        while some := set(islice(rest, IDS_AT_ONCE)):
            content = msgspec.json.encode({"job": list(map(_Id, some))})
            reply = self.connection.ask("POST", f"/jobs?action={action}", "application/json", content=content)
            rows = {row.id: row for row in listed(decoded(reply, _Rows).job)}
            if rows.keys() != some:
                raise CallError(Failure(Cause.CUT_SHORT, "the reply does not cover the jobs that were asked about"))
            found += [row for row in rows.values() if row.code != "404"]
        return found

    def _read(self, action: str, remote_ids: Collection[str]) -> list[Row]:
        for row in (rows := self.act(action, remote_ids)):
            if row.code != "200":
                raise CallError(Failure(Cause.REJECTED, clipped(f"it can't tell of a job: {row.code} {row.reason}")))
        return rows

    def states(self, remote_ids: Collection[str]) -> dict[str, str]:
        return {row.id: row.state for row in self._read("status", remote_ids)}

    def infos(self, remote_ids: Collection[str]) -> dict[str, Info]:
        return {row.id: _info(row) for row in self._read("info", remote_ids)}

    def delegations_of(self, remote_ids: Collection[str]) -> dict[str, list[str]]:
        rows = self._read("delegations", remote_ids)
        return {row.id: list(filter(REMOTE_ID.fullmatch, listed(row.delegation_id))) for row in rows}

    def has_delegation(self, delegation: str) -> bool:
        """Its listing is no proof: that also has those whose files it has lost."""
        try:
            self.connection.ask("POST", f"/delegations/{delegation}?action=get")
        except HttpError as error:
            if error.status != 404:
                raise
            return False
        return True

    def record(self, remote_id: str, kind: str) -> str | None:
        """One of the files that the site keeps on a job, as it is now."""
        try:
            return self.connection.ask("GET", f"/jobs/{remote_id}/diagnose/{kind}").decode(errors="replace")
        except HttpError as error:
            if error.status != 404:
                raise
        return None

    def has_file(self, remote_id: str, name: str) -> bool:
        try:
            self.connection.ask("HEAD", session_path(remote_id, name))
        except HttpError as error:
            if error.status != 404:
                raise
            return False
        return True

    def end_of_file(self, remote_id: str, name: str, most: int) -> bytes | None:
        """None if the job's folder has no such file."""
        path = session_path(remote_id, name)
        try:
            with self.connection.stream("HEAD", path) as reply:
                length = reply.headers.get("Content-Length", "")
            size = int(length) if re.fullmatch(r"[0-9]{1,18}", length) else 0
            part = {"Range": f"bytes={size - most}-{size - 1}"} if size > most else {}
            return self.connection.ask("GET", path, headers=part)[-most:]
        except HttpError as error:
            if error.status != 404:
                raise
        return None

    def awaits_input(self, remote_id: str) -> bool | None:
        """True only with proof that a file which the job needs from us has not arrived. None if it denies the job."""
        if (waits := self._awaits_input(remote_id)) is not None:
            return waits
        return bool(self._awaits_input(remote_id)) if self.states([remote_id]) else None

    def _awaits_input(self, remote_id: str) -> bool | None:
        """None if it lacks a record, as it does of all while its file system is away."""
        if (inputs := self.record(remote_id, "input")) is None:
            return None
        entries = map(_FILE_NAME.findall, inputs.split("\n"))
        if not (needed := {_unescaped(entry[0]) for entry in entries if entry and ":" not in "".join(entry[1:2])}):
            return False
        arrived = self.record(remote_id, "input_status")
        return None if arrived is None else bool(needed - set(arrived.split("\n")))


def _unescaped(name: str) -> str:
    return re.sub(r"\\(.)", r"\1", name)


def _info(row: Row) -> Info:
    activity = row.info_document.get("ComputingActivity") if isinstance(row.info_document, dict) else None
    fields = activity if isinstance(activity, dict) else {}

    def texts(name: str) -> list[str]:
        return [each for each in listed(fields.get(name)) if isinstance(each, str)]

    def number(name: str) -> int | None:
        return next((int(each) for each in texts(name) if re.fullmatch(r"-?[0-9]{1,10}", each)), None)

    def moment(name: str) -> int | None:
        with contextlib.suppress(ValueError, IndexError, OverflowError):
            return int(datetime.fromisoformat(texts(name)[0]).timestamp())
        return None

    states = dict(each.partition(":")[::2] for each in texts("State"))
    slots = max(number("RequestedSlots") or 1, 1)
    return Info(
        site_status=states.get("arcrest", ""),
        proven="nordugrid" in states,
        failed_in=states.get("nordugrid", "").partition("::")[2],
        name=clipped("".join(texts("Name"))) or None,
        error=clipped("; ".join(texts("Error"))) or None,
        exit_code=number("ExitCode"),
        wall=(number("UsedTotalWallTime") or 0) // slots,  # The site has multiplied it.
        slots=slots,
        cpu=number("UsedTotalCPUTime") or 0,
        submitted=moment("SubmissionTime"),
        started=moment("StartTime"),
        node=next(map(node_name, texts("ExecutionNode")), None),
    )
