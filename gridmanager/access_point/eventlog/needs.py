"""Which of a job's attributes its events are made from. A whole ad would cost several times as much to read."""

from gridmanager.access_point.eventlog.fields import attribute_names
from gridmanager.access_point.eventlog.usage import usage_attributes
from gridmanager.bindings.ads import Ad, text
from gridmanager.bindings.configuration import configured

MOST_ATTRIBUTES = 500
ATTRIBUTES = (
    *("UserLog", "UserLogUseXML", "DAGManNodesLog", "DAGManNodesMask", "JobAdInformationAttrs", "LeaveJobInQueue"),
    *("HoldReasonSubCode", "RemoveReason", "RemoteUserCpu", "RemoteSysCpu", "ProvisionedResources"),
    *usage_attributes(None),
)


def is_wanted(ad: Ad) -> bool:
    return bool(text(ad, "UserLog") or text(ad, "DAGManNodesLog") or configured("EVENT_LOG"))


def further_attributes(ad: Ad) -> list[str]:
    """Those that the job or the global log asks for by name."""
    names = [*attribute_names(text(ad, "JobAdInformationAttrs"))]
    if listing := text(ad, "ProvisionedResources"):
        names += usage_attributes(listing)
    return names + list(attribute_names(configured("EVENT_LOG_JOB_AD_INFORMATION_ATTRS")))
