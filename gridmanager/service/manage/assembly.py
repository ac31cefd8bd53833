"""Puts manage mode's parts together."""

from collections.abc import Collection

from gridmanager.service.manage.batch import Performer
from gridmanager.service.manage.early_jobs import EarlyJobs
from gridmanager.service.manage.job_logs import JobLogs
from gridmanager.service.manage.leases import Leases
from gridmanager.service.manage.manager import Manager
from gridmanager.service.manage.outbox import Outbox
from gridmanager.service.manage.permissions import Permissions
from gridmanager.service.manage.policy_pass import PolicyPass
from gridmanager.service.manage.proxies import ProxyWatch
from gridmanager.service.manage.publishing import Publisher
from gridmanager.service.manage.relocation import Relocation
from gridmanager.service.manage.site_calls import SiteCalls
from gridmanager.service.manage.takeover import Takeover
from gridmanager.service.manage.write_rounds import Writer
from gridmanager.service.observe.assembly import ObserveMode
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.fleet import TrackedJob


class ManageMode:
    def __init__(self, runtime: Runtime, observe: ObserveMode, relocation: Relocation) -> None:
        fleet, local, mode, loops = observe.fleet, observe.local.state, observe.mode, observe.sites

        def may_act() -> bool:
            return local.answers and mode.may_act

        def resume() -> None:
            observe.registry.no_other_manager()
            self.manager.wake_all()
            leases.jobs_changed(fleet.jobs.values())

        def ruled(jobs: Collection[TrackedJob]) -> None:
            self.manager.jobs_changed(jobs)

        isolation = observe.local.isolation
        writer = Writer(runtime, fleet, isolation, local, may_act)
        policy = PolicyPass(runtime, fleet, isolation, local, lambda: fleet.known and may_act(), ruled)
        sites = SiteCalls(runtime, may_act, loops.saw_progress)
        leases = Leases(runtime, may_act, writer, sites, loops.call_failed)
        self._outbox = Outbox(runtime)
        performer = Performer(
            runtime=runtime,
            registry=observe.registry,
            local_state=local,
            loops=loops,
            writer=writer,
            logs=JobLogs(runtime, isolation),
            outbox=self._outbox,
            sites=sites,
            staging=observe.staging,
            leases=leases,
            permissions=Permissions(runtime, policy.read_edit_rules),
            policy=policy.policy,
        )
        self.manager: Manager = Manager(runtime, fleet, observe.local, may_act, performer, relocation)
        self.takeover = Takeover(runtime, mode, local, resume)
        publisher = Publisher(runtime, fleet, local, mode, writer)
        early, proxies = EarlyJobs(runtime, fleet, self.manager.limits_changed), ProxyWatch(runtime, self.manager)
        observe.listeners.add(early, self.manager, leases, self.takeover, publisher, proxies)
        self._rounds = self.takeover.rounds, publisher.rounds, policy.rounds

    def start(self) -> None:
        self._outbox.start()
        for rounds in self._rounds:
            rounds.start()
