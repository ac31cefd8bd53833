"""Which events the log sums up under `log.jobs`, and the lines that stand for them."""

from collections import Counter
from dataclasses import dataclass, field

from gridmanager.core.events import Event, Field
from gridmanager.core.text import plural

MOST_NAMED = 3  # Jobs, or sites, in one line.
THICK = 30  # Events of one stream in one interval.
_CHANGE = ("remote_status", "local_status", "to")
# What one mistake, or one command, causes by the thousand. The field says whose it was.
_IN_BULK = {
    "job_set_aside": "owner",
    "job_invalid": "owner",
    "credential_expiring": "owner",
    "credential_unusable": "owner",
    "resource_denied": "owner",
    "resource_up": "owner",
    "resource_down": "named_by",
    "resource_drained": "id",
    "resource_resumed": "id",
    "drain_planned": "id",
    "drain_cancelled": "id",
}
_Key = tuple[Field, ...]


@dataclass
class _Gathered:
    first: Event
    shared: tuple[str, ...]  # The fields that all of them have alike.
    bad_exits: int = 0
    ids: list[str] = field(default_factory=list)
    sites: Counter[Field] = field(default_factory=Counter)

    def summary(self, now: float) -> Event:
        first, count = self.first.fields, self.sites.total()
        fields = {name: first[name] for name in self.shared if first.get(name) is not None}
        if len(self.sites) > 1:
            busiest = ", ".join(f"{site} ({each})" for site, each in self.sites.most_common(MOST_NAMED))
            fields |= {"sites": len(self.sites), "busiest": busiest}
        elif first.get("resource"):
            fields["resource"] = first["resource"]
        fields["count"] = count
        extras: dict[str, Field] = {"jobs": ",".join(self.ids), "failed": self.bad_exits, "reason": first.get("reason")}
        fields |= {name: value for name, value in extras.items() if value}
        message = f"{plural(count, 'job')}." if self.ids else f"{plural(count, 'event')} like: {self.first.message}"
        return Event(self.first.name, message, fields, now)


class Summary:
    """Gathers events about jobs, for each site and kind of change. `take` is to be called once in each interval."""

    def __init__(self) -> None:
        self._gathered: dict[_Key, _Gathered] = {}

    @property
    def is_idle(self) -> bool:
        """Whether `take` has nothing to do."""
        return not self._gathered

    def offer(self, event: Event) -> bool:
        """Whether the event is gathered, and so gets no line of its own."""
        if "job" not in event.fields or event.name == "action_failed":
            return False
        self._gather(event, ("resource", *_CHANGE))
        return True

    def take(self, now: float) -> list[Event]:
        gathered, self._gathered = self._gathered, {}
        return [each.summary(now) for each in gathered.values()]

    def _gather(self, event: Event, shared: tuple[str, ...]) -> None:
        fields = event.fields
        key = (event.name, *map(fields.get, shared))
        gathered = self._gathered.get(key) or self._gathered.setdefault(key, _Gathered(event, shared))
        gathered.sites[fields.get("resource")] += 1
        gathered.bad_exits += _is_bad_exit(event)
        if "job" in fields and len(gathered.ids) < MOST_NAMED:
            gathered.ids.append(str(fields["job"]))


class SummaryWhenThick(Summary):
    """Gathers only from streams that are thick in this interval or were in the last, and over all sites.

    Routine changes are one stream. Each owner's bulk trouble of one kind is another, so it hides nobody else's.
    """

    def __init__(self) -> None:
        super().__init__()
        self._counts: Counter[_Key] = Counter()
        self._were_thick: set[_Key] = set()

    @property
    def is_idle(self) -> bool:
        return not (self._counts or self._were_thick)

    def offer(self, event: Event) -> bool:
        stream: _Key = ()
        shared: tuple[str, ...] = _CHANGE[:2]
        if (whose := _IN_BULK.get(event.name)) and event.fields.get(whose):
            stream, shared = (event.name, event.fields[whose]), (whose,)
        elif not _is_routine(event):
            return False
        self._counts[stream] += 1
        if is_thick := self._counts[stream] > THICK or stream in self._were_thick:
            self._gather(event, shared)
        return is_thick

    def take(self, now: float) -> list[Event]:
        self._were_thick = {stream for stream, count in self._counts.items() if count > THICK}
        self._counts.clear()
        gathered, self._gathered = self._gathered, {}
        return [each.summary(now) if each.sites.total() > 1 else each.first for each in gathered.values()]


def _is_bad_exit(event: Event) -> bool:
    return bool(event.fields.get("exit_code") or event.fields.get("exit_signal"))


def _is_routine(event: Event) -> bool:
    tells_of_trouble = event.level != "info" or event.name in ("job_retry", "job_fate") or _is_bad_exit(event)
    return ("job" in event.fields or "remote_id" in event.fields) and not tells_of_trouble
