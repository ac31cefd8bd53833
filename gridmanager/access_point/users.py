"""The account of a job's owner, as the local schedd itself would choose it."""

from collections.abc import Collection

from gridmanager.bindings.ads import text
from gridmanager.bindings.queue import Queue
from gridmanager.core.jobs import LocalJob
from gridmanager.core.releases import release_of

_MAPS_USERS_FROM = (24, 6)
_HAS_ANOTHER_ACCOUNT = "OsUser =!= undefined && OsUser =!= splitUserName(User)[0]"


def maps_users(version: str) -> bool:
    """Whether a schedd with that `CondorVersion` may run a user's jobs under an account of another name."""
    release = release_of(version)
    return not release or release >= _MAPS_USERS_FROM


def set_accounts(queue: Queue, jobs: Collection[LocalJob], known: dict[str, str | None]) -> None:
    """Such a schedd keeps the account in its record of the user. A job's own `OsUser` may be its submitter's word.

    Otherwise it is the job's `Owner`, which every schedd checks and lets nobody change. The schedd is asked only if
    a job's user is not `known`, and its answer is added there.
    """
    if not jobs or not queue.maps_users:
        return
    if new := {job.user for job in jobs} - known.keys():
        with queue.calling() as schedd:
            records = schedd.queryUserAds(_HAS_ANOTHER_ACCOUNT, ["User", "OsUser"])
        accounts = {text(record, "User"): text(record, "OsUser") for record in records}
        known.update({user: accounts.get(user) for user in (*known, *new)})
    for job in jobs:
        job.os_user = known[job.user]
