"""The local schedd's own rules for all jobs."""

import msgspec

from gridmanager.core.edit_rules import EditRules


class SystemRule(msgspec.Struct, frozen=True):
    """One of the schedd's `SYSTEM_PERIODIC_*` expressions, with those for its reason and subcode."""

    macro: str
    expression: str
    reason: str | None = None
    subcode: str | None = None


class SystemPolicy(msgspec.Struct, frozen=True):
    """`interval` is the schedd's PERIODIC_EXPR_INTERVAL."""

    holds: list[SystemRule] = []
    removals: list[SystemRule] = []
    interval: int = 60
    edits: EditRules = msgspec.field(default_factory=EditRules)
