"""Keeps each resource's condition up to date, and announces each outage and each refusal once, and its end."""

from gridmanager.core.health import Health
from gridmanager.core.site.calls import PollFails
from gridmanager.core.site.credentials import judge
from gridmanager.core.text import plural, span
from gridmanager.service.listeners import Listener
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.facts import is_news
from gridmanager.service.state.fleet import Condition, Resource, SiteState


class HealthReporter:
    def __init__(self, runtime: Runtime, listener: Listener) -> None:
        self._store, self._announcer, self._clock = runtime.store, runtime.announcer, runtime.clock
        self._listener = listener

    def poll_fails(self, site: SiteState, notice: PollFails) -> None:
        schedd, part = site.name.schedd, notice.part
        fields = {"cause": str(notice.failure.cause), "reason": notice.failure.reason}
        reader = site.reader(part.view) if part and part.view else None
        if notice.credential:
            identity = notice.credential.identity
            message = f"Calls to {schedd} as {identity.owner} fail, while it answers others."
            fields |= {"owner": identity.owner, "credential": identity.credential or ""}
        elif part and (owner := part.owner or (reader and reader.identity.owner)):
            message = f"{schedd} failed one user's poll. Nothing is concluded from it."
            fields |= {"owner": owner}
        elif part:
            message = f"{schedd} failed the poll that all owners share, so it is asked about each one's jobs apart."
        else:
            message = f"{schedd} answers a ping but failed a poll. Nothing is concluded from it."
        self._announcer.say_of_site(site.name, "poll_failed", message, **fields)

    def review_site(self, site: SiteState) -> None:
        """To be called after its `health` has changed."""
        name, outage = site.name, site.health.outage
        if site.health.address and site.health.address != self._store.facts("address").get(site.key):
            self._store.set_fact("address", site.key, site.health.address)
        if outage and site.down_since is None:
            site.record.add(self._clock.now(), failures=1)
            if is_news(self._store, "outage", site.key, str(self._clock.wall())):
                jobs = sum(len(resource.jobs) for resource in site.resources.values())
                message = f"{name.schedd} is down. Nothing is concluded about its {plural(jobs, 'job')}."
                fields = {"cause": str(outage.cause), "reason": outage.reason}
                if not (site.health.reached or site.health.address):  # Its name may be made up, with thousands more.
                    fields["named_by"] = site.added_by
                self._announcer.say_of_site(name, "resource_down", message, **fields)
            site.down_since = float(self._store.facts("outage")[site.key])
        elif not outage and site.health.reached:
            site.down_since = None
            if since := self._store.facts("outage").get(site.key):
                self._store.drop_fact("outage", site.key)
                seconds = round(self._clock.wall() - float(since), 1)
                message = f"{name.schedd} is back after {span(seconds)}."
                self._announcer.say_of_site(name, "resource_up", message, seconds=seconds)
        for resource in list(site.resources.values()):
            self.review(resource)

    def review(self, resource: Resource) -> None:
        """To be called after its `credential` has changed."""
        health, reason = judge(resource.credential, resource.site.health)
        if health is resource.health:
            resource.condition = Condition(health, reason, resource.since)
            return
        since, owner, schedd = self._clock.wall(), resource.identity.owner, resource.site.name.schedd
        if health is Health.DOWN:
            since = resource.site.down_since or since
        elif health is Health.DENIED:
            if is_news(self._store, "denied", resource.key, str(since)):
                message = f"The credential of {owner} is no good for {schedd}."
                self._announcer.say_of_resource(resource, "resource_denied", message, reason=reason)
            since = float(self._store.facts("denied")[resource.key])
        elif health is Health.UP and (denied_since := self._store.facts("denied").get(resource.key)):
            self._store.drop_fact("denied", resource.key)
            seconds = round(since - float(denied_since), 1)
            message = f"{schedd} accepts the credential of {owner} again, after {span(seconds)}."
            self._announcer.say_of_resource(resource, "resource_up", message, seconds=seconds)
        resource.condition = Condition(health, reason, since)
        self._listener.resource_changed(resource)
