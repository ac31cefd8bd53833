"""What the service runs on. It holds nothing about jobs or sites, and a simulation replaces it."""

from dataclasses import dataclass

from gridmanager.service.announcer import Announcer
from gridmanager.service.calls import Calls
from gridmanager.service.clock import Clock
from gridmanager.service.state.current import CurrentSettings
from gridmanager.service.state.facts import Facts
from gridmanager.service.tasks import Tasks
from gridmanager.service.timetable import Timetable


@dataclass(frozen=True)
class Runtime:
    clock: Clock
    tasks: Tasks
    timetable: Timetable
    settings: CurrentSettings
    store: Facts
    announcer: Announcer
    calls: Calls
