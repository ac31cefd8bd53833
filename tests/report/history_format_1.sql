-- A history in format 1. Every later release must open it whole, so never edit it: add a file for the next format.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE events (seq INTEGER PRIMARY KEY AUTOINCREMENT, time REAL NOT NULL, job TEXT, body TEXT NOT NULL);
INSERT INTO events VALUES(41,1700000000.5,NULL,'["started","Started.",{"mode":"manage"}]');
INSERT INTO events VALUES(42,1700000001.5,'12.3','["job_status","Job 12.3 runs.",{"job":"12.3","remote_status":"RUNNING"}]');
INSERT INTO events VALUES(43,1700000002.5,'12.4','["job_missing","Job 12.4 is missing at Zürich.",{"job":"12.4","remote_status":null}]');
CREATE TABLE facts (kind TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (kind, key)) WITHOUT ROWID;
INSERT INTO facts VALUES('drain','ce.example.org','root');
DELETE FROM sqlite_sequence;
INSERT INTO sqlite_sequence VALUES('events',50);
CREATE INDEX events_by_time ON events (time);
CREATE INDEX events_by_job ON events (job) WHERE job IS NOT NULL;
COMMIT;
