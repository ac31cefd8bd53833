"""Writes HTCondor's job event logs, which the bindings can only read."""

from gridmanager.access_point.eventlog.needs import ATTRIBUTES, MOST_ATTRIBUTES, further_attributes, is_wanted
from gridmanager.access_point.eventlog.writer import EventLog
from gridmanager.core.plans.changes import Kind

__all__ = ["ATTRIBUTES", "MOST_ATTRIBUTES", "EventLog", "Kind", "further_attributes", "is_wanted"]
