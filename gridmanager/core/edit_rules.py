"""Which attributes of a queued job the local schedd lets its owner change.

Our writer is a queue super user. So before it writes what an owner has asked for, these rules are applied for it.
"""

from collections.abc import Iterable

import msgspec

from gridmanager.core.jobs import LocalJob


class EditRules(msgspec.Struct, frozen=True):
    """The attributes are in lower case. Super users may change those that are `protected`, and nobody the others."""

    protected: frozenset[str] = frozenset()
    immutable: frozenset[str] = frozenset()
    super_users: frozenset[str] = frozenset()

    def obstacle(self, job: LocalJob, names: Iterable[str], by_operator: bool = False) -> str | None:
        is_super = by_operator or not self.super_users.isdisjoint((job.owner, job.user))
        for name in names:
            if name.lower() in self.immutable:
                return f"the local schedd lets nobody change {name} (IMMUTABLE_JOB_ATTRS or SECURE_JOB_ATTRS)"
            if name.lower() in self.protected and not is_super:
                return f"the local schedd does not let a job's owner change {name} (PROTECTED_JOB_ATTRS)"
        return None

    def obstacle_to_moving(self, job: LocalJob, by_operator: bool = False) -> str | None:
        return self.obstacle(job, ("GridResource", "GridJobId") if job.grid_job_id else ("GridResource",), by_operator)
