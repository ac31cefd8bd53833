"""Writes HTCondor's job event logs, which the bindings can only read."""

from gridmanager.access_point.eventlog.log_files import EventLog
from gridmanager.access_point.eventlog.needs import (
    ATTRIBUTES,
    MOST_ATTRIBUTES,
    files_of,
    further_attributes,
    is_wanted,
    past_of,
    printed_for_events,
)
from gridmanager.core.plans.changes import Kind

__all__ = [
    "ATTRIBUTES",
    "MOST_ATTRIBUTES",
    "EventLog",
    "Kind",
    "files_of",
    "further_attributes",
    "is_wanted",
    "past_of",
    "printed_for_events",
]
