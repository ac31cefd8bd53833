"""The settings that the stock gridmanager and its GAHP servers read, and what each means here.

`Given` are those that the administrator has set, by their names in capitals with any prefix. Where two give the same
setting, the earlier wins.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from enum import Flag, auto
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple, TypeAlias

from gridmanager.core.ids import Site
from gridmanager.drivers import GRID_TYPES

Given: TypeAlias = Mapping[str, str]

MAX_JOBS = "submit.max_jobs"
STOCK_MAX_JOBS = 1000  # What the stock gridmanager takes for a limit that is no positive number.
GAHPS = ("C_GAHP_WORKER_THREAD", "C_GAHP", "ARC_GAHP")  # The subsystems that call sites for it.
LONGEST = 3650 * 86400  # Seconds.


class Calls(Flag):
    NONE = 0
    LOCAL = auto()  # To the local schedd, its collector and the event logs.
    SITES = auto()
    ALL = LOCAL | SITES


class Row(NamedTuple):
    """`default` is a glob. A row stands in for one of `ours`, or is passed on to `calls`, or has no effect.

    Only the `grid_types` read it, if any are listed, and `{}` in its name stands for the grid type.
    """

    names: str
    ours: str | None = None
    calls: Calls = Calls.NONE
    default: str | None = None
    grid_types: tuple[str, ...] = ()
    instead: str = ""  # Why it has no effect.


_WHERE = {Calls.LOCAL: "to calls on this host", Calls.SITES: "to calls to sites", Calls.ALL: "as it is"}
_NO_GAHP = "there is no GAHP server"
_BATCHES = "calls are sized by the time that they take"
_ONE_POLL = "one poll covers all of a site's jobs"
_RENEWED = "a renewed proxy is sent as soon as it is noticed"
_OWN_PACE = "the service limits the time that periodic policy takes by itself"
_ONE_SERVICE = "one service has all the jobs"
_LOG = "the section `log` takes its place"

# Of the rows for one of ours, the first that is set applies.
TABLE = (
    Row("GRIDMANAGER_MAX_SUBMITTED_JOBS_PER_RESOURCE_{}", MAX_JOBS),
    Row("GRIDMANAGER_MAX_SUBMITTED_JOBS_PER_RESOURCE", MAX_JOBS, default="1000"),
    Row("GRIDMANAGER_JOB_PROBE_INTERVAL_{}", "poll.interval"),
    Row("GRIDMANAGER_JOB_PROBE_INTERVAL", "poll.interval"),
    Row("CONDOR_JOB_POLL_INTERVAL", "poll.interval", grid_types=("condor",)),
    Row("INFN_JOB_POLL_INTERVAL", "poll.interval", grid_types=("slurm",)),
    Row("GRIDMANAGER_EMPTY_RESOURCE_DELAY", "poll.forget_after"),
    Row("GRIDMANAGER_RESOURCE_PROBE_INTERVAL", "ping.max_interval"),
    Row("GRIDMANAGER_CONNECT_FAILURE_RETRY_INTERVAL", "ping.interval", default="5", grid_types=("condor",)),
    # The first has a default, so the second never reaches the jobs for a schedd.
    Row("GRIDMANAGER_GAHP_CALL_TIMEOUT_CONDOR", "submit.transfer_timeout", default="28800", grid_types=("condor",)),
    Row("GRIDMANAGER_GAHP_CALL_TIMEOUT", "submit.transfer_timeout", grid_types=("arc",)),
    Row("GRIDMANAGER_CONTACT_SCHEDD_DELAY", "local.interval", default="5"),
    Row("GRIDMANAGER_MINIMUM_PROXY_TIME", "credentials.warn_before"),
    Row("GAHP_SSL_CAFILE GAHP_SSL_CADIR", calls=Calls.SITES, grid_types=("arc",)),
    Row("CONDORC_ATTRS_TO_COPY", calls=Calls.ALL, grid_types=("condor",)),
    Row("GRIDMANAGER_JOB_PROBE_RATE GRIDMANAGER_JOB_PROBE_RATE_{}", instead=_ONE_POLL),
    Row("GRIDMANAGER_MAX_PENDING_REQUESTS", default="50", instead=_BATCHES),
    Row("GRIDMANAGER_MAX_PENDING_SUBMITS GRIDMANAGER_MAX_PENDING_SUBMITS_PER_RESOURCE", instead=_BATCHES),
    Row("C_GAHP_MAX_FILE_REQUESTS", default="10", instead=_BATCHES),
    Row("C_GAHP_CONTACT_SCHEDD_DELAY CGAHP_SCHEDD_INTERACTION_TIME", default="5", instead=_BATCHES),
    Row("GRIDMANAGER_CONNECT_FAILURE_RETRY_COUNT", default="3", instead="an outage is waited out"),
    Row("GRIDMANAGER_COLLECTOR_UPDATE_INTERVAL", instead="grid ads go out at least once a minute"),
    Row("MAX_PERIODIC_EXPR_INTERVAL", default="1200", instead=_OWN_PACE),
    Row("PERIODIC_EXPR_TIMESLICE", default="0.01", instead=_OWN_PACE),
    Row("GRIDMANAGER_CHECKPROXY_INTERVAL GRIDMANAGER_PROXY_REFRESH_INTERVAL", instead=_RENEWED),
    Row("GRIDMANAGER_PROXY_REFRESH_TIME", default="21600", instead=_RENEWED),
    Row("GRIDMANAGER_SELECTION_EXPR", instead=_ONE_SERVICE),
    Row("GRIDMANAGER_LOG_APPEND_SELECTION_EXPR", default="false", instead=_ONE_SERVICE),
    Row("GRIDMANAGER_LOG GRIDMANAGER_LOCK", default="*/gridmanagerlo[gc]*", instead=_LOG),
    Row("GRIDMANAGER_DEBUG", instead=_LOG),
    Row("GRIDMANAGER_GAHP_RESPONSE_TIMEOUT", default="20", instead=_NO_GAHP),
    Row("GRIDMANAGER_GAHPCLIENT_DEBUG GAHP_DEBUG_HIDE_SENSITIVE_DATA", default="true", instead=_NO_GAHP),
    Row("GRIDMANAGER_GAHPCLIENT_DEBUG_SIZE", default="0", instead=_NO_GAHP),
    Row("CONDOR_GAHP CONDOR_GAHP_WORKER", default="*/condor_c-gahp*", instead=_NO_GAHP),
    Row("ARC_GAHP", default="*/arc_gahp", instead=_NO_GAHP),
    Row("ARC_GAHP_COMMAND_LIMIT", default="1000", instead=_NO_GAHP),
    Row("ARC_GAHP_USE_THREADS", default="false", instead=_NO_GAHP),
    Row("BATCH_GAHP SLURM_GAHP", default="*/blahpd", grid_types=("slurm",), instead=_NO_GAHP),
    Row("REMOTE_GAHP", default="*/remote_gahp", grid_types=("slurm",), instead=_NO_GAHP),
    Row("BATCH_GAHP_CHECK_STATUS_ATTEMPTS", default="5", grid_types=("slurm",), instead="an outage is waited out"),
    Row("ARC_GAHP_LIFETIME GSI_DAEMON_NAME", instead=_NO_GAHP),
)
OURS = frozenset(row.ours for row in TABLE if row.ours)

# Every HTCondor program reads these, so they are the gridmanager's own only with its prefix or a GAHP server's.
_CONNECTING = "SEC_* AUTH_SSL_* SSL_* SCITOKENS_* KERBEROS_* FS_*_DIR TRUST_DOMAIN* *LOWPORT *HIGHPORT"
_OF_JOBS = "DELEGATE_* CHIRP_DELAYED_UPDATE_PREFIX EVENT_LOG* *USERLOG_* CREATE_LOCKS_ON_LOCAL_DISK LOCAL_DISK_LOCK_DIR"
_OF_THIS_HOST = "SYSTEM_PERIODIC_* PERIODIC_EXPR_INTERVAL MAIL SENDMAIL MAIL_FROM EMAIL_* CONDOR_ADMIN"
_BUILT_IN = "C_GAHP_WORKER_THREAD.AUTH_SSL_USE_CLIENT_PROXY_ENV_VAR"  # Here, the job's own proxy decides that.


def _is_among(name: str, globs: str) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs.split())


def _as_stock_calls(grid_type: str) -> str:
    """That is the first word of a GridResource. A setting for no one site has no grid type."""
    return GRID_TYPES[grid_type].prefix.split()[0].upper() if grid_type else ""


@cache
def _rows_by_name(grid_types: tuple[str, ...]) -> dict[str, Row]:
    return {
        name: row for row in TABLE for each in grid_types for name in row.names.format(_as_stock_calls(each)).split()
    }


def row_of(name: str, grid_types: Collection[str]) -> Row | None:
    """Of a name in capitals. A prefix must be the gridmanager's, a GAHP server's, or that of the schedd we serve."""
    prefix, _, bare = name.rpartition(".")
    if row := _rows_by_name(tuple(grid_types)).get(bare):
        return row
    if prefix not in ("GRIDMANAGER", *GAHPS) or name == _BUILT_IN:
        return None
    if _is_among(bare, _CONNECTING) and prefix != "ARC_GAHP":
        return Row(bare, calls=Calls.LOCAL if prefix == "GRIDMANAGER" else Calls.SITES)
    if _is_among(bare, _OF_THIS_HOST) and prefix == "GRIDMANAGER":
        return Row(bare, calls=Calls.LOCAL)
    if _is_among(bare, _OF_JOBS):
        return Row(bare, calls=Calls.ALL if prefix == "GRIDMANAGER" else Calls.SITES)
    return Row(bare, instead="the service has no such setting")


def is_set(name: str, value: str, row: Row) -> bool:
    """HTCondor itself can't tell a default from the same value written out, unless it has a prefix."""
    return bool(value) and ("." in name or not fnmatchcase(value.lower(), row.default or ""))


def source(given: Given, ours: str, grid_type: str) -> str | None:
    """The name of the setting that stands in for one of ours."""
    for row in TABLE:
        if row.ours == ours and grid_type in (row.grid_types or [grid_type]):
            wanted = row.names.replace("{}", _as_stock_calls(grid_type))
            name = next((each for each in given if each.rpartition(".")[2] == wanted), None)
            if name and (ours == MAX_JOBS or 0 < _leading_number(given[name]) <= LONGEST):
                return name
    return None


def value_for(given: Given, ours: str, site: Site | None = None) -> int | None:
    """In jobs or in seconds."""
    if (name := source(given, ours, site.grid_type if site else "")) is None:
        return None
    return _most_jobs(given[name], site) if site and ours == MAX_JOBS else _leading_number(given[name])


def _most_jobs(text: str, site: Site) -> int:
    """A limit, and then pairs of a part of a site's name and that site's limit. The last pair that matches wins."""
    limit, *pairs = text.replace(",", " ").split() or [""]
    for part, own in zip(pairs[::2], pairs[1::2], strict=False):
        if part.lower() in site.schedd.lower() or (not site.pool and part.lower() in site.key.lower()):
            limit = own
    return max(_leading_number(limit), 0) or STOCK_MAX_JOBS


def _leading_number(text: str) -> int:
    return int(found[0]) if (found := re.match(r"\s*[-+]?[0-9]{1,18}", text)) else 0


def passed_on(given: Given, calls: Calls, grid_types: Collection[str]) -> dict[str, str]:
    """What HTCondor's library is to be told for these calls, by the names without their prefixes."""
    found: dict[str, str] = {}
    for name, value in given.items():
        if (row := row_of(name, grid_types)) and calls in row.calls:
            found.setdefault(name.rpartition(".")[2], value)
    return found


def effects(given: Given, own: Collection[str], grid_types: Collection[str]) -> Iterator[tuple[str, bool, str]]:
    """Each name, whether it applies, and how or why not. `own` are those of ours that our settings file gives."""
    seen = set()
    for name in given:
        if (row := row_of(name, grid_types)) is None:
            continue
        served = [each for each in grid_types if each in (row.grid_types or [each])]
        if not served:
            yield name, False, f"it is for {' and '.join(row.grid_types)} jobs"
        elif row.ours in own:
            yield name, False, f"{row.ours} is given in the settings file"
        elif row.ours and (types := [each for each in served if source(given, row.ours, each) == name]):
            for_some = f" for {' and '.join(types)} jobs" if len(types) < len(grid_types) else ""
            yield name, True, f"as {row.ours}{for_some}"
        elif row.ours:
            other = source(given, row.ours, served[0])
            yield name, False, f"{other} applies instead" if other else "it is no positive number of seconds"
        elif row.calls and (key := (name.rpartition(".")[2], row.calls)) not in seen:
            seen.add(key)
            yield name, True, _WHERE[row.calls]
        else:
            yield name, False, row.instead or "the same setting with another prefix applies instead"
