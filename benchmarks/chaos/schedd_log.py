"""Reads from a schedd's own log which holds it began and took back.

It stops a job's shadow before the client has confirmed the hold. Without that word it sets the job back to running, and
removes it when the shadow ends.
"""

import re
from datetime import datetime

_CUT = re.compile(r"((?:^\S+ \S+ Job \S+ put on hold: .*\n)+)(\S+ \S+) .*actOnJobs: .*: aborting$", re.MULTILINE)


def cut_holds(log: str) -> dict[str, float]:
    """When it last happened, by remote id."""
    return {
        remote_id: datetime.strptime(when, "%m/%d/%y %H:%M:%S").timestamp()
        for holds, when in _CUT.findall(log)
        for remote_id in re.findall(r"Job (\S+) put on hold", holds)
    }
