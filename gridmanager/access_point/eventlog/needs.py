"""Which of a job's attributes its events are made from. A whole ad would cost several times as much to read."""

import os

from gridmanager.access_point.eventlog.fields import LONGEST_TEXT_BYTES, attribute_names
from gridmanager.access_point.eventlog.usage import usage_attributes
from gridmanager.bindings.ads import Ad, as_status, number, print_ad, put, source, text
from gridmanager.bindings.configuration import configured
from gridmanager.core.failures import clipped
from gridmanager.core.plans.log_state import Past

MOST_ATTRIBUTES = 500
ATTRIBUTES = (
    *("UserLog", "UserLogUseXML", "DAGManNodesLog", "DAGManNodesMask", "JobAdInformationAttrs", "LeaveJobInQueue"),
    *("HoldReasonSubCode", "RemoveReason", "RemoteUserCpu", "RemoteSysCpu", "ProvisionedResources"),
    *("LastHoldReason", "LastHoldReasonCode", "LastHoldReasonSubCode"),
    *usage_attributes(None),
)


def is_wanted(ad: Ad) -> bool:
    return bool(text(ad, "UserLog") or text(ad, "DAGManNodesLog") or configured("EVENT_LOG"))


def files_of(ad: Ad) -> str:
    """The job's own logs, for people to read."""
    return clipped(" and ".join(filter(None, (path_of(ad, name) for name in ("UserLog", "DAGManNodesLog")))))


def path_of(ad: Ad, attribute: str) -> str | None:
    path = text(ad, attribute)
    if not path or path.startswith("/"):
        return path
    return os.path.join(text(ad, "Iwd") or "", path)


def past_of(ad: Ad) -> Past:
    return Past(number(ad, "NumHolds") or 0, number(ad, "LastHoldReasonCode"), as_status(number(ad, "LastJobStatus")))


def printed_for_events(ad: Ad) -> str:
    """No event holds more of a text than its beginning, so a large ad loses the rest."""
    if len(printed := print_ad(ad)) <= 4 * LONGEST_TEXT_BYTES:
        return printed
    for name, expression in source(ad).items():
        if len(expression) > LONGEST_TEXT_BYTES and name.isascii():
            put(ad, name, (text(ad, name) or "")[:LONGEST_TEXT_BYTES] or None)
    return print_ad(ad)


def further_attributes(ad: Ad) -> list[str]:
    """Those that the job or the global log asks for by name."""
    names = [*attribute_names(text(ad, "JobAdInformationAttrs"))]
    if listing := text(ad, "ProvisionedResources"):
        names += usage_attributes(listing)
    return names + list(attribute_names(configured("EVENT_LOG_JOB_AD_INFORMATION_ATTRS")))
