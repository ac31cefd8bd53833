"""The `sitecustomize` of a service under test. It pauses a child at each distinct write, the first time it is reached.

Every call still goes to the real bindings. A point is the chain of lines that leads to the write, with the attribute
if it is an edit. The child leaves a file for the test in $TRIPWIRE_FOLDER, and goes on when the test deletes it.
"""

import hashlib
import json
import os
import sys
import tempfile
import time

FOLDER = os.environ.get("TRIPWIRE_FOLDER")
WHEN = os.environ.get("TRIPWIRE_WHEN")
MOST_PER_JOB = int(os.environ.get("TRIPWIRE_MOST_PER_JOB", "0"))
LONGEST_PAUSE = 120


def _pause(call, arguments):
    chain, jobs, frame = [], [], sys._getframe()
    while frame:
        if "/condor/actions/" in frame.f_code.co_filename or frame.f_code.co_filename.endswith("/condor/site.py"):
            chain.insert(0, f"{frame.f_code.co_name}:{frame.f_lineno}")
            if frame.f_code.co_name == "perform":
                jobs = list(frame.f_locals["batch"].orders)
        frame = frame.f_back
    point = " ".join([*chain[bool(jobs) :], call])
    if call == "edit" and "copy_usage" not in point:
        point += f" {arguments[1]}"
    step = f"{FOLDER}/{point.partition(':')[0]}"
    spent = any(len(os.listdir(f"{FOLDER}/{job}")) >= MOST_PER_JOB for job in jobs if os.path.isdir(f"{FOLDER}/{job}"))
    if not jobs or (spent and os.path.isdir(step)):
        return
    name = hashlib.sha256(point.encode()).hexdigest()[:16]
    try:
        with tempfile.NamedTemporaryFile("w", dir=FOLDER) as claim:  # So that a kill can't leave half a claim.
            json.dump({"point": point, "jobs": jobs, "pid": os.getpid()}, claim)
            claim.flush()
            os.link(claim.name, f"{FOLDER}/{name}.point")
    except FileExistsError:
        return
    os.makedirs(step, exist_ok=True)
    for job in jobs:
        os.makedirs(f"{FOLDER}/{job}/{name}")
    os.link(f"{FOLDER}/{name}.point", paused := f"{FOLDER}/{name}.paused")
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
    from gridmanager.access_point.shared_queue import SharedQueue

    for each in ("edit", "act", "submit", "spool", "retrieve"):
        _wrap(htcondor2.Schedd, each)
    _wrap(SharedQueue, "_set_jointly", "edit")  # Another child makes this edit, outside any batch.
    _wrap(EventLog, "write")
