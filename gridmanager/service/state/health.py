"""Keeps each resource's condition up to date, and announces each outage and each refusal once, and its end."""

import time

from gridmanager.core.health import Health, judge
from gridmanager.core.text import plural, span
from gridmanager.service.announcer import Announcer
from gridmanager.service.listeners import Listener
from gridmanager.service.state.facts import Facts, is_news
from gridmanager.service.state.fleet import Condition, Resource, SiteState


class HealthReporter:
    def __init__(self, store: Facts, announcer: Announcer, listener: Listener) -> None:
        self._store, self._announcer, self._listener = store, announcer, listener

    def review_site(self, site: SiteState) -> None:
        """To be called after its `health` has changed."""
        name, outage = site.name, site.health.outage
        if outage and site.down_since is None:
            site.record.add(time.monotonic(), failures=1)
            if is_news(self._store, "outage", site.key, str(time.time())):
                jobs = sum(len(resource.jobs) for resource in site.resources.values())
                message = f"{name.schedd} is down. Nothing is concluded about its {plural(jobs, 'job')}."
                fields = {"cause": str(outage.cause), "reason": outage.reason}
                self._announcer.say_of_site(name, "resource_down", message, **fields)
            site.down_since = float(self._store.facts("outage")[site.key])
        elif not outage and site.health.reached:
            site.down_since = None
            if since := self._store.facts("outage").get(site.key):
                self._store.drop_fact("outage", site.key)
                seconds = round(time.time() - float(since), 1)
                message = f"{name.schedd} is back after {span(seconds)}."
                self._announcer.say_of_site(name, "resource_up", message, seconds=seconds)
        for resource in list(site.resources.values()):
            self.review(resource)

    def review(self, resource: Resource) -> None:
        """To be called after its `inspection` or `verification` has changed."""
        health, reason = judge(resource.inspection, resource.site.health, resource.verification)
        if health is resource.health:
            resource.condition = Condition(health, reason, resource.since)
            return
        since, owner, schedd = time.time(), resource.identity.owner, resource.site.name.schedd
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
