"""Incidents that are over, in the history's file. They are kept as long as the totals."""

import sqlite3

import msgspec

from gridmanager.core.incidents import Incident
from gridmanager.report.history import History


def add(history: History, incident: Incident) -> None:
    values = incident.resource, incident.start, incident.end, msgspec.json.encode(incident).decode()
    history.execute("INSERT INTO incidents VALUES (NULL, ?, ?, ?, ?)", *values)


def prune(history: History, before: float) -> None:
    history.execute("DELETE FROM incidents WHERE end < ?", before)


def resources(connection: sqlite3.Connection) -> list[str]:
    return [resource for (resource,) in connection.execute("SELECT DISTINCT resource FROM incidents")]


def read(connection: sqlite3.Connection, since: float, until: float) -> list[Incident]:
    rows = connection.execute("SELECT body FROM incidents WHERE end >= ? AND start <= ?", (since, until))
    return [msgspec.json.decode(body, type=Incident) for (body,) in rows]
