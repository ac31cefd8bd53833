"""What each event holds. The wording is part of the format: readers match it to the letter."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gridmanager.access_point.eventlog.fields import Scalar, integer, line, scalar
from gridmanager.access_point.eventlog.usage import usage_fields, usage_table
from gridmanager.bindings.ads import Ad, value
from gridmanager.core.plans.changes import Kind

INFORMATION = 28


class Event(NamedTuple):
    """`body` is for text logs and `fields` for XML and JSON. `name` is the event's MyType."""

    number: int
    name: str
    body: str
    fields: dict[str, Scalar]


Content = tuple[str, dict[str, Scalar]]

# Readers take these for the event's identity, in any letter case, so no attribute of a job may replace one.
_IDENTITY = frozenset({"mytype", "eventtypenumber", "eventtime", "cluster", "proc", "subproc"})
_OUTCOME = frozenset({"terminatednormally", "returnvalue", "terminatedbysignal"})
_NO_TIME = "Usr 0 00:00:00, Sys 0 00:00:00"


def describe(kind: Kind, ad: Ad) -> Event:
    name, _, content = _KINDS[kind]
    return Event(int(kind), name, *content(ad))


def information(trigger: Event, ad: Ad, attributes: Sequence[str]) -> Event:
    """The event that follows `trigger` in a log that asks for some of the job's attributes."""
    fields = dict(trigger.fields)
    for attribute in attributes:
        if attribute.lower() not in _IDENTITY and (found := scalar(ad, attribute)) is not None:
            fields[attribute] = found
    fields["TriggerEventTypeNumber"] = trigger.number
    fields["TriggerEventTypeName"] = _KINDS[Kind(trigger.number)][1]
    return Event(INFORMATION, trigger.name, "Job ad information event triggered.\n", fields)


def _present(**fields: str) -> dict[str, Scalar]:
    return {name: field for name, field in fields.items() if field}


def _execute(ad: Ad) -> Content:
    resource = line(ad, "GridResource")
    return f"Job executing on host: {resource}\n", _present(ExecuteHost=resource)


def _evicted(_: Ad) -> Content:
    body = (
        "Job was evicted.\n\t(0) CPU times\n"
        f"\t\t{_NO_TIME}  -  Run Remote Usage\n\t\t{_NO_TIME}  -  Run Local Usage\n"
        "\t0  -  Run Bytes Sent By Job\n\t0  -  Run Bytes Received By Job\n"
    )
    return body, {
        "Checkpointed": False,
        "TerminatedAndRequeued": False,
        "TerminatedNormally": False,
        "RunLocalUsage": _NO_TIME,
        "RunRemoteUsage": _NO_TIME,
        "SentBytes": 0.0,
        "ReceivedBytes": 0.0,
    }


def _terminated(ad: Ad) -> Content:
    outcome, outcome_fields = _outcome(ad)
    remote = f"Usr {_clock(integer(ad, 'RemoteUserCpu'))}, Sys {_clock(integer(ad, 'RemoteSysCpu'))}"
    usage = {
        name: amount
        for name, amount in usage_fields(ad).items()
        if name.lower() not in _IDENTITY and name.lower() not in _OUTCOME
    }
    body = (
        f"Job terminated.\n{outcome}"
        f"\t\t{remote}  -  Run Remote Usage\n\t\t{_NO_TIME}  -  Run Local Usage\n"
        f"\t\t{remote}  -  Total Remote Usage\n\t\t{_NO_TIME}  -  Total Local Usage\n"
        "\t0  -  Run Bytes Sent By Job\n\t0  -  Run Bytes Received By Job\n"
        "\t0  -  Total Bytes Sent By Job\n\t0  -  Total Bytes Received By Job\n"
        f"{usage_table(usage)}"
    )
    return body, {
        **usage,
        **outcome_fields,
        "RunLocalUsage": _NO_TIME,
        "RunRemoteUsage": remote,
        "TotalLocalUsage": _NO_TIME,
        "TotalRemoteUsage": remote,
        "SentBytes": 0.0,
        "ReceivedBytes": 0.0,
        "TotalSentBytes": 0.0,
        "TotalReceivedBytes": 0.0,
    }


def _outcome(ad: Ad) -> Content:
    """An ad that doesn't say how the job ended gives "signal -1", never a success."""
    by_signal = value(ad, "ExitBySignal")
    if by_signal == 0 and isinstance(value(ad, "ExitCode"), int):
        code = integer(ad, "ExitCode")
        fields: dict[str, Scalar] = {"TerminatedNormally": True, **({"ReturnValue": code} if code >= 0 else {})}
        return f"\t(1) Normal termination (return value {code})\n", fields
    signal = integer(ad, "ExitSignal", -1) if by_signal else -1
    fields = {"TerminatedNormally": False, **({"TerminatedBySignal": signal} if signal >= 0 else {})}
    return f"\t(0) Abnormal termination (signal {signal})\n\t(0) No core file\n", fields


def _clock(seconds: int) -> str:
    minutes, seconds = divmod(max(0, seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours // 24} {hours % 24:02}:{minutes:02}:{seconds:02}"


def _aborted(ad: Ad) -> Content:
    reason = line(ad, "RemoveReason")
    return "Job was aborted.\n" + (f"\t{reason}\n" if reason else ""), _present(Reason=reason)


def _held(ad: Ad) -> Content:
    name = "HoldReason" if value(ad, "HoldReason") is not None else "LastHoldReason"  # It may have been released.
    reason, code, subcode = line(ad, name), integer(ad, f"{name}Code"), integer(ad, f"{name}SubCode")
    body = f"Job was held.\n\t{reason or 'Reason unspecified'}\n\tCode {code} Subcode {subcode}\n"
    return body, {**_present(HoldReason=reason), "HoldReasonCode": code, "HoldReasonSubCode": subcode}


def _released(ad: Ad) -> Content:
    reason = line(ad, "ReleaseReason")
    return "Job was released.\n" + (f"\t{reason}\n" if reason else ""), _present(Reason=reason)


def _listing(headline: str, *attributes: str) -> Callable[[Ad], Content]:
    def content(ad: Ad) -> Content:
        fields = {attribute: line(ad, attribute) for attribute in attributes}
        rows = "".join(f"    {name}: {field or 'UNKNOWN'}\n" for name, field in fields.items())
        return f"{headline}\n{rows}", _present(**fields)

    return content


# MyType, TriggerEventTypeName and content. HTCondor has no MyType for the last two, and calls them FutureEvent.
_KINDS: dict[Kind, tuple[str, str, Callable[[Ad], Content]]] = {
    Kind.EXECUTE: ("ExecuteEvent", "ULOG_EXECUTE", _execute),
    Kind.EVICTED: ("JobEvictedEvent", "ULOG_JOB_EVICTED", _evicted),
    Kind.TERMINATED: ("JobTerminatedEvent", "ULOG_JOB_TERMINATED", _terminated),
    Kind.ABORTED: ("JobAbortedEvent", "ULOG_JOB_ABORTED", _aborted),
    Kind.HELD: ("JobHeldEvent", "ULOG_JOB_HELD", _held),
    Kind.RELEASED: ("JobReleaseEvent", "ULOG_JOB_RELEASED", _released),
    Kind.RESOURCE_UP: (
        "GridResourceUpEvent",
        "ULOG_GRID_RESOURCE_UP",
        _listing("Grid Resource Back Up", "GridResource"),
    ),
    Kind.RESOURCE_DOWN: (
        "GridResourceDownEvent",
        "ULOG_GRID_RESOURCE_DOWN",
        _listing("Detected Down Grid Resource", "GridResource"),
    ),
    Kind.GRID_SUBMIT: (
        "GridSubmitEvent",
        "ULOG_GRID_SUBMIT",
        _listing("Job submitted to grid resource", "GridResource", "GridJobId"),
    ),
    Kind.STATUS_UNKNOWN: ("FutureEvent", "ULOG_JOB_STATUS_UNKNOWN", _listing("The job's remote status is unknown")),
    Kind.STATUS_KNOWN: ("FutureEvent", "ULOG_JOB_STATUS_KNOWN", _listing("The job's remote status is known again")),
}
