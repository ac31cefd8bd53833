"""Writes HTCondor's job event logs, which the bindings can only read."""

from gridmanager.condor.eventlog.events import Kind
from gridmanager.condor.eventlog.writer import EventLog

__all__ = ["EventLog", "Kind"]
