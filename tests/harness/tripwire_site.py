"""The `sitecustomize` of a service under test. It pauses a child at each distinct write, the first time it is reached.

Every call still goes to the real bindings. The child leaves a file for the test in $TRIPWIRE_FOLDER, and goes on when
the test deletes it.
"""

import json
import os
import sys
import tempfile
import time

FOLDER = os.environ.get("TRIPWIRE_FOLDER")
WHEN = os.environ.get("TRIPWIRE_WHEN")
LONGEST_PAUSE = 120
# The local writes on which a promise rests. The others, and every order of them, are tested in memory.
WATCHED = ("JobStatus", "Managed", "GridJobId", "GridManagerIntent", "GridResource")


def _place(call, arguments):
    """The name of this point, and the local jobs that it is about."""
    frame = sys._getframe()
    while frame:
        name, found = frame.f_code.co_name, frame.f_locals
        if name == "act" and "request" in found:
            return f"{found['request'].action}: {call}", [task.local.id for task in found["request"].tasks]
        if name == "write_all":
            return f"log {arguments[0].name}", [entry.job for entry in found["entries"]]
        if name == "write" and "plans" in found and (call == "act" or arguments[1] in WATCHED):
            if call == "act":
                return "write: dequeue", list(found["plans"])
            plain = arguments[1] in ("JobStatus", "Managed") or arguments[2] == "undefined"
            value = arguments[2].rstrip('")').rpartition('"')[2]  # An expression ends with its usual value.
            return f"write: {arguments[1]} {value if plain else 'set'}", list(found["plans"])
        frame = frame.f_back
    return None, []


def _pause(call, arguments):
    point, jobs = _place(call, arguments)
    if point is None:
        return
    try:
        with tempfile.NamedTemporaryFile("w", dir=FOLDER) as claim:  # So that a kill can't leave half a claim.
            json.dump({"point": point, "jobs": jobs, "pid": os.getpid()}, claim)
            claim.flush()
            os.chmod(claim.name, 0o644)
            os.link(claim.name, f"{FOLDER}/{point}.point")
    except FileExistsError:
        return
    os.link(f"{FOLDER}/{point}.point", paused := f"{FOLDER}/{point}.paused")
    deadline = time.monotonic() + LONGEST_PAUSE
    while os.path.exists(paused) and time.monotonic() < deadline:
        time.sleep(0.02)


def _wrap(owner, method, call=None):
    real, call = getattr(owner, method), call or method

    def wrapped(self, *arguments, **options):
        if WHEN == "before":
            _pause(call, arguments)
        result = real(self, *arguments, **options)
        if WHEN == "after":
            _pause(call, arguments)
        return result

    setattr(owner, method, wrapped)


if FOLDER and "gridmanager.workers.forkserver" in sys.orig_argv:
    import htcondor2

    from gridmanager.access_point.eventlog import EventLog
    from gridmanager.bindings import confinement

    for each in ("edit", "act", "submit", "spool"):
        _wrap(htcondor2.Schedd, each)
    _wrap(confinement, "run_in", "retrieve")  # From inside, no file could be left for the test.
    _wrap(EventLog, "write")
