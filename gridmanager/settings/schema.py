"""The settings and their defaults. Durations are in seconds.

A field's annotation carries the function that reads it from the file, so a new setting is one line here.
"""

import os
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from gridmanager.core.events import Level
from gridmanager.core.ids import Site
from gridmanager.drivers import GRID_TYPES, matches, our_jobs, stock_settings
from gridmanager.settings import values

SYSTEM_STATE_FOLDER = Path("/var/lib/gridmanager")
FIXED_WHILE_RUNNING = ("mode", "grid_types", "state_dir", "local.schedd", "local.constraint", "metrics.listen")
NOT_IN_THE_FILE = ("restated", "stock")

MINUTE = 60.0
HOUR = 60 * MINUTE
DAY = 24 * HOUR

Duration: TypeAlias = Annotated[float, values.read_duration]
Count: TypeAlias = Annotated[int, values.read_count]
Name: TypeAlias = Annotated[str, values.read_name]
Location: TypeAlias = Annotated[Path, values.read_path]
Changes: TypeAlias = dict[str, Any]


class Local(msgspec.Struct, frozen=True):
    schedd: Name | None = None
    constraint: Annotated[str, values.read_constraint] = "true"
    interval: Duration = 5.0
    full_interval: Duration = 10 * MINUTE


class Poll(msgspec.Struct, frozen=True):
    interval: Duration = 60.0
    probe_interval: Duration | None = 5.0
    timeout: Duration = 30.0
    stale_after: Duration = 15 * MINUTE
    usage_interval: Duration = 15 * MINUTE
    forget_after: Duration = HOUR


class Ping(msgspec.Struct, frozen=True):
    interval: Duration = 5.0
    max_interval: Duration = 2 * MINUTE


class Submit(msgspec.Struct, frozen=True):
    max_jobs: Count = 10_000
    max_idle: Count | None = None
    max_held: Count | None = None
    site_max_jobs: Count | None = None
    transfer_timeout: Duration = 8 * HOUR
    stall_timeout: Duration = 2 * MINUTE
    retry_delay: Duration = 10.0


class Failover(msgspec.Struct, frozen=True):
    after_down: Duration = 10 * MINUTE
    after_idle: Duration | None = None
    max_moves: Annotated[int, values.read_count_or_zero] = 3


class Quality(msgspec.Struct, frozen=True):
    window: Duration = HOUR
    min_jobs: Count = 10
    bad_share: Annotated[float, values.read_share] = 0.8
    flaky_share: Annotated[float, values.read_share] = 0.25
    short_run: Duration | None = None
    stalled_after: Duration = 6 * HOUR
    throttle: Annotated[bool, values.read_switch] = False


class Downtime(msgspec.Struct, frozen=True):
    match: Name
    cron: Annotated[str, values.read_cron]
    duration: Duration
    reason: Name | None = None
    owner: Name | None = None
    group: Name | None = None


class DowntimeFeed(msgspec.Struct, frozen=True):
    format: Literal["topology", "gocdb"]
    source: Annotated[str | Path, values.read_source]
    interval: Duration = 15 * MINUTE


class Credentials(msgspec.Struct, frozen=True):
    warn_before: Duration = 10 * MINUTE
    hold_after: Duration = HOUR


class Limits(msgspec.Struct, frozen=True):
    jobs: Count = 1_000_000
    sites: Count = 2_000
    groups: Count = 2_000
    reply: Count = 500_000


class Log(msgspec.Struct, frozen=True):
    level: Level = "info"
    format: Literal["text", "json"] = "text"
    file: Location | None = None
    jobs: Literal["auto", "each", "summary"] = "auto"


class Metrics(msgspec.Struct, frozen=True):
    listen: Annotated[str, values.read_address] | None = None

    def address(self) -> tuple[str, int] | None:
        return None if self.listen is None else values.split_address(self.listen)


class History(msgspec.Struct, frozen=True):
    keep: Duration = 7 * DAY
    keep_totals: Duration = 400 * DAY
    max_size: Annotated[int, values.read_size] = 4 * 10**9


class Hook(msgspec.Struct, frozen=True):
    events: tuple[Annotated[str, values.read_event], ...]
    command: tuple[Annotated[str, values.read_argument], ...]
    timeout: Duration = 30.0


class Override(msgspec.Struct, frozen=True):
    """An entry of `resources`. Each section holds only the keys that the entry gives."""

    match: Name
    poll: Annotated[Changes, Poll] = msgspec.field(default_factory=dict)
    ping: Annotated[Changes, Ping] = msgspec.field(default_factory=dict)
    submit: Annotated[Changes, Submit] = msgspec.field(default_factory=dict)
    failover: Annotated[Changes, Failover] = msgspec.field(default_factory=dict)
    quality: Annotated[Changes, Quality] = msgspec.field(default_factory=dict)


class SiteSettings(msgspec.Struct, frozen=True):
    """What applies to one site, after overrides. `stock_limit` is HTCondor's setting that gives `submit.max_jobs`."""

    poll: Poll
    ping: Ping
    submit: Submit
    failover: Failover
    quality: Quality
    stock_limit: str | None = None


class Settings(msgspec.Struct, frozen=True):
    mode: Literal["observe", "manage"] = "observe"
    grid_types: tuple[Annotated[str, values.read_grid_type], ...] = tuple(GRID_TYPES)[:1]
    state_dir: Location | None = None
    group_by: Annotated[str, values.read_attribute] | None = None
    local: Local = Local()
    poll: Poll = Poll()
    ping: Ping = Ping()
    submit: Submit = Submit()
    failover: Failover = Failover()
    quality: Quality = Quality()
    downtimes: tuple[Downtime, ...] = ()
    downtime_feeds: tuple[DowntimeFeed, ...] = ()
    credentials: Credentials = Credentials()
    limits: Limits = Limits()
    resources: tuple[Override, ...] = ()
    log: Log = Log()
    metrics: Metrics = Metrics()
    history: History = History()
    hooks: tuple[Hook, ...] = ()
    restated: frozenset[str] = frozenset()  # Those of `own` that the file gives their default value.
    stock: dict[str, str] = {}  # What the administrator has set for the stock gridmanager.

    @property
    def own(self) -> set[str]:
        """Of the settings that one of HTCondor's can stand in for, those that the file gives."""
        changed = {key for key in stock_settings.OURS if attrgetter(key)(self) != attrgetter(key)(Settings())}
        return changed | self.restated

    def inheriting(self, stock: stock_settings.Given) -> "Settings":
        """With what the administrator has set for the stock gridmanager. `for_site` applies the rest of that."""
        sections = self._inherited(stock, ("local", "credentials"))
        return replace(self, stock=dict(stock), **sections)

    def _inherited(
        self, stock: stock_settings.Given, names: tuple[str, ...], site: Site | None = None
    ) -> dict[str, Any]:
        sections = {name: getattr(self, name) for name in names}
        for key in stock_settings.OURS - self.own if stock else ():
            section, _, name = key.partition(".")
            if section in sections and (value := stock_settings.value_for(stock, key, site)):
                sections[section] = replace(sections[section], **{name: value})
        return sections

    def our_jobs(self) -> str:
        """The constraint for the jobs that we serve."""
        return our_jobs(self.local.constraint, self.grid_types)

    def state_folder(self) -> Path:
        """Where a daemon started by this account, in this environment, keeps its state."""
        if self.state_dir is not None:
            return self.state_dir
        if from_systemd := os.environ.get("STATE_DIRECTORY", "").split(":")[0]:
            return Path(from_systemd)
        if os.geteuid() == 0:
            return SYSTEM_STATE_FOLDER
        base = os.environ.get("XDG_STATE_HOME", "")
        return Path(base if os.path.isabs(base) else os.path.expanduser("~/.local/state"), "gridmanager")

    def state_folders(self) -> list[Path]:
        """Where a client looks for a daemon, in order."""
        if self.state_dir is not None:
            return [self.state_dir]
        return list(dict.fromkeys([self.state_folder(), SYSTEM_STATE_FOLDER]))

    def for_site(self, site: Site) -> SiteSettings:
        entry = next((each for each in self.resources if matches(each.match, site)), Override(""))
        sections = self._inherited(self.stock, ("poll", "ping", "submit", "failover", "quality"), site)
        limit = stock_settings.source(self.stock, stock_settings.MAX_JOBS, site.grid_type)
        is_ours = not limit or "max_jobs" in entry.submit or stock_settings.MAX_JOBS in self.own
        return SiteSettings(
            **{name: replace(section, **getattr(entry, name)) for name, section in sections.items()},
            stock_limit=None if is_ours else limit,
        )


def needs_restart(old: Settings, new: Settings) -> list[str]:
    """The names of the changed settings that a reload can't apply."""
    return [name for name in FIXED_WHILE_RUNNING if attrgetter(name)(old) != attrgetter(name)(new)]


def keep_fixed(old: Settings, new: Settings) -> Settings:
    """The new settings, except for those that a reload can't apply."""
    return replace(
        new,
        mode=old.mode,
        grid_types=old.grid_types,
        state_dir=old.state_dir,
        local=replace(new.local, schedd=old.local.schedd, constraint=old.local.constraint),
        metrics=replace(new.metrics, listen=old.metrics.listen),
    )
