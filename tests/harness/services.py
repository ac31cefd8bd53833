"""Starting the service, and reading its log and its answers."""

import json
import socket

from gridmanager.service.api.protocol import socket_path
from gridmanager_sandbox import wait_for

ALARMS = (
    "job_missing",
    "orphan",
    "resource_down",
    "resource_denied",
    "poll_failed",
    "local_down",
    "job_invalid",
    "internal_error",
)
PATIENT = {"poll": {"timeout": "60s"}}  # No deadline may decide a test on a busy machine.


def watch(box, access, poll=None, **settings):
    """A service in observe mode that is not started yet."""
    return box.service(access, {"poll": {"interval": "400ms", "timeout": "30s", **(poll or {})}, **settings})


def manager(box, pool, quick=True, **settings):
    """A service in manage mode that has taken over, and is not started yet. Without `quick` it has its defaults."""
    service = box.service(pool, {"mode": "manage"}, quick)
    if quick:
        service.configure({"poll": {"timeout": "30s"}, "submit": {"retry_delay": "200ms"}})
    service.configure(settings)
    service.take_over()
    return service


def mark(service):
    return len(service.events())


def polls(service, site, count=2):
    """Waits for that many more polls, and returns the last. The second is sure to have begun after this call."""
    return service.wait_event("poll", after=mark(service), count=count, schedd=site.name)


def alarms(service, after=0):
    """The name of each, with its job or else its schedd."""
    return [(each["event"], each.get("job") or each.get("schedd")) for each in service.events(ALARMS, after=after)]


def states(rows):
    return {row["id"]: (row["state"], row["remote_status"]) for row in rows}


def audit(service):
    done = service.cli("audit", "--json", timeout=120)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def take_down(service, site):
    """Kills the site's schedd, and waits until the service has noticed."""
    seen = mark(service)
    site.kill()
    service.wait_event("resource_down", after=seen, schedd=site.name)


def answer(service, *arguments, status=0, user=None):
    done = service.cli(*arguments, "--json", user=user)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def refused(service, *arguments, status=1, user=None):
    """The complaint, on one line."""
    done = service.cli(*arguments, user=user)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return " ".join(done.stderr.split())


def wait_refusal(service, job, words):
    """Until `failures` has the job as refused, in those words of its site and none of ours."""

    def look():
        rows = (row for row in answer(service, "failures") if row["outcome"] == "refused")
        return [each["text"] for row in rows for each in row["jobs"] if each["job"] == job]

    (said,) = wait_for(look, f"the refusal of job {job} to be recorded")
    assert (words in said, "release it" in said) == (True, False), said


def recorded(service, job, event):
    """Those events in the job's history."""
    (life,) = answer(service, "history", job)
    return [each for each in life["events"] if each["event"] == event]


def prose(service, *arguments, status=0):
    done = service.cli(*arguments)
    assert done.returncode == status, done.stderr
    print(done.stdout)
    return done.stdout


def connect(service):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(60)
    with socket_path(service.state_dir) as path:
        connection.connect(path)
    return connection
