"""The owners' tokens and proxies, and how a child reads them. It stands in for `bindings/credentials.py`."""

from dataclasses import dataclass

from benchmarks.simulation.world import Blocked, World
from gridmanager.bindings.credentials import HANGS, MOST_HUNG, READ_WITHIN
from gridmanager.core.credentials import Identity, Inspection
from gridmanager.core.failures import CallError, Cause, Failure

LIFETIME = 86400


@dataclass
class File:
    """One that `hangs` is on a mount that does. One that `hangs_calls` reads well, but no call with it returns."""

    owner: str
    user: str
    expiry: int
    problem: str | None = None
    hangs: bool = False
    hangs_calls: bool = False


class Files:
    def __init__(self, world: World) -> None:
        self._world = world
        self.by_path: dict[str, File] = {}
        self.hanging_jobs: set[str] = set()  # Their input, output and event log are on a mount that hangs.

    def path(self, owner: str, name: str) -> str:
        return f"/home/{owner}/{name}"

    def write(self, owner: str, name: str, user: str | None = None) -> str:
        """Makes or renews a credential, and returns its path."""
        path = self.path(owner, name)
        self.by_path[path] = File(owner, user or owner, int(self._world.timeline.wall()) + LIFETIME)
        return path

    def _open(self, identity: Identity) -> File | None:
        self._world.acting_for(identity.owner, "used the identity")
        return self.by_path[identity.credential] if identity.credential else None

    def inspect(self, identities: list[Identity]) -> list[Inspection]:
        found, hung = [], 0
        for identity in identities:
            if (file := self._open(identity)) is None:
                found.append(Inspection(None, "none"))
            elif file.hangs:
                found.append(Inspection(f"the file {identity.credential} {HANGS}"))
                if (hung := hung + 1) >= MOST_HUNG:
                    break
            elif file.problem:
                found.append(Inspection(f"the file {identity.credential} {file.problem}", file.problem))
            else:
                expiries = (file.expiry, None) if identity.token else (None, file.expiry)
                found.append(Inspection(None, str(file.expiry), *expiries, user=file.user))
        if hung:
            self._world.child.leave_thread_behind(READ_WITHIN)
        return found

    def present(self, identity: Identity, needed: bool) -> File | None:
        """The credential for a call, if it is of any use."""
        if (file := self._open(identity)) is None:
            return None
        if file.hangs:
            self._world.child.leave_thread_behind(READ_WITHIN)
            raise CallError(Failure(Cause.TIMED_OUT, f"the file {identity.credential} {HANGS}", local=True))
        if file.problem and needed:
            raise CallError(Failure(Cause.DENIED, f"the file {identity.credential} {file.problem}", local=True))
        if file.hangs_calls:
            raise Blocked
        return None if file.problem else file
