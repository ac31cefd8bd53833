"""`log.jobs: summary`: events about jobs, gathered into one for each site and kind of change."""

from dataclasses import dataclass, field

from gridmanager.core.events import Event, Field
from gridmanager.core.text import plural

MOST_IDS = 3
# The fields that tell one kind of change from another.
_KIND = ("resource", "remote_status", "local_status", "to")


@dataclass
class _Gathered:
    first: Event
    count: int = 0
    bad_exits: int = 0
    ids: list[str] = field(default_factory=list)


class JobSummary:
    def __init__(self) -> None:
        self._gathered: dict[tuple[Field, ...], _Gathered] = {}

    def offer(self, event: Event) -> bool:
        """Whether the event is one that is gathered."""
        fields = event.fields
        if "job" not in fields or event.name == "action_failed":
            return False
        key = (event.name, *map(fields.get, _KIND))
        gathered = self._gathered.get(key) or self._gathered.setdefault(key, _Gathered(event))
        gathered.count += 1
        gathered.bad_exits += bool(fields.get("exit_code") or fields.get("exit_signal"))
        if len(gathered.ids) < MOST_IDS:
            gathered.ids.append(str(fields["job"]))
        return True

    def take(self, now: float) -> list[Event]:
        gathered, self._gathered = self._gathered, {}
        return [_summary(each, now) for each in gathered.values()]


def _summary(gathered: _Gathered, now: float) -> Event:
    first = gathered.first.fields
    fields = {name: first[name] for name in _KIND if first.get(name) is not None}
    fields |= {"count": gathered.count, "jobs": ",".join(gathered.ids)}
    if gathered.bad_exits:
        fields["failed"] = gathered.bad_exits
    if first.get("reason"):
        fields["reason"] = first["reason"]
    return Event(gathered.first.name, f"{plural(gathered.count, 'job')}.", fields, now)
