"""The tables of the history's file, as the steps from each format to the next.

A released step is never edited. None rewrites a row, so a migration takes no time whatever the file's size.
"""

TO_FORMAT_1 = """
CREATE TABLE events (seq INTEGER PRIMARY KEY AUTOINCREMENT, time REAL NOT NULL, job TEXT, body TEXT NOT NULL);
CREATE INDEX events_by_time ON events (time);
CREATE INDEX events_by_job ON events (job) WHERE job IS NOT NULL;
CREATE TABLE facts (kind TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (kind, key)) WITHOUT ROWID;
"""
TO_FORMAT_2 = """
ALTER TABLE events ADD COLUMN shape INTEGER;
CREATE TABLE shapes (id INTEGER PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE marks (job INTEGER PRIMARY KEY, mark INTEGER NOT NULL);
CREATE TABLE places (
    id INTEGER PRIMARY KEY, resource TEXT NOT NULL, owner TEXT NOT NULL, job_group TEXT NOT NULL,
    UNIQUE (resource, owner, job_group)
);
CREATE TABLE totals (
    span INTEGER, start INTEGER, place INTEGER, body BLOB NOT NULL, PRIMARY KEY (span, start, place)
) WITHOUT ROWID;
"""
TO_FORMAT_3 = """
CREATE TABLE incidents (
    id INTEGER PRIMARY KEY, resource TEXT NOT NULL, start REAL NOT NULL, end REAL, body TEXT NOT NULL
);
CREATE INDEX incidents_by_end ON incidents (end);
CREATE TABLE failures (
    name INTEGER UNIQUE, time REAL, resource TEXT, owner TEXT, account TEXT, job_group TEXT, job TEXT, remote_id TEXT,
    kind TEXT, outcome TEXT, blamed INTEGER, run_seconds REAL, node TEXT, source TEXT, text TEXT, cause TEXT
);
CREATE INDEX failures_by_site ON failures (resource, time);
"""
_STEPS = (TO_FORMAT_1, TO_FORMAT_2, TO_FORMAT_3)
VERSION = len(_STEPS)


def upgrade(version: int) -> str:
    """The statements that bring a file of that format, or an empty one of format 0, up to date."""
    return f"{''.join(_STEPS[version:])} PRAGMA user_version = {VERSION};"
