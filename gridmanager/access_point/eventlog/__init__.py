"""Writes HTCondor's job event logs, which the bindings can only read."""

from gridmanager.access_point.eventlog.events import Kind
from gridmanager.access_point.eventlog.writer import EventLog

__all__ = ["EventLog", "Kind"]
