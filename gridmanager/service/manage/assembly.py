"""Puts manage mode's parts together."""

from collections.abc import Collection

from gridmanager.core.health import Health
from gridmanager.service.announcer import Announcer
from gridmanager.service.calls import Calls
from gridmanager.service.manage.batch import Performer
from gridmanager.service.manage.job_logs import JobLogs
from gridmanager.service.manage.leases import Leases
from gridmanager.service.manage.manager import Manager
from gridmanager.service.manage.permissions import Permissions
from gridmanager.service.manage.policy_pass import PolicyPass
from gridmanager.service.manage.publishing import Publisher
from gridmanager.service.manage.relocation import Relocation
from gridmanager.service.manage.setbacks import Setbacks
from gridmanager.service.manage.site_calls import SiteCalls
from gridmanager.service.manage.takeover import Takeover
from gridmanager.service.manage.writer import Writer
from gridmanager.service.observe.tracker import Tracker
from gridmanager.service.state.current import CurrentSettings, Mode
from gridmanager.service.state.facts import Facts
from gridmanager.service.state.fleet import TrackedJob
from gridmanager.service.tasks import Tasks
from gridmanager.service.timetable import Timetable


class ManageMode:
    def __init__(
        self,
        tracker: Tracker,
        settings: CurrentSettings,
        mode: Mode,
        calls: Calls,
        store: Facts,
        announcer: Announcer,
        tasks: Tasks,
        timetable: Timetable,
        relocation: Relocation,
    ) -> None:
        fleet, local = tracker.fleet, tracker.local.state

        def may_act() -> bool:
            return local.health is Health.UP and mode.may_act

        def resume() -> None:
            tracker.registry.no_other_manager()
            self.manager.wake_all()
            leases.jobs_changed(fleet.jobs.values())

        def ruled(jobs: Collection[TrackedJob]) -> None:
            self.manager.jobs_changed(jobs)

        writer = Writer(fleet, may_act, calls, tasks)
        policy = PolicyPass(fleet, local, may_act, settings, calls, announcer, tasks, timetable, ruled)
        sites = SiteCalls(tracker, may_act, calls, store)
        logs = JobLogs(settings, calls, announcer)
        leases = Leases(may_act, writer, sites, tracker.call_failed, announcer, tasks)
        permissions = Permissions(store, policy.read_edit_rules)
        performer = Performer(
            tracker, writer, logs, sites, tracker.staging, leases, permissions, announcer, tasks, policy.policy
        )
        setbacks = Setbacks(tracker, announcer)
        self.manager: Manager = Manager(tracker, settings, may_act, performer, setbacks, relocation, store, tasks)
        self.takeover = Takeover(mode, local, settings, calls, announcer, tasks, resume)
        publisher = Publisher(fleet, local, mode, settings, writer, calls, announcer, tasks, timetable)
        self.listeners = (self.manager, leases, self.takeover, publisher)
        self.rounds = [self.takeover.rounds, publisher.rounds, policy.rounds]
