"""Announces each outage and each refusal once, and its end."""

import time

from gridmanager.core.failures import Failure
from gridmanager.core.text import plural, span
from gridmanager.service.context import Context
from gridmanager.service.state.fleet import Health, Resource, SiteState


def site_is_down(context: Context, site: SiteState, failure: Failure) -> None:
    if site.outage is None:
        site.record.add(time.monotonic(), failures=1)
        if context.is_news("outage", site.key, str(time.time())):
            jobs = sum(len(resource.jobs) for resource in site.resources.values())
            message = f"{site.name.schedd} is down. Nothing is concluded about its {plural(jobs, 'job')}."
            context.say_of_site(site, "resource_down", message, cause=str(failure.cause), reason=failure.reason)
        site.down_since = float(context.store.facts("outage")[site.key])
    site.outage = failure
    review_site(context, site)


def site_is_up(context: Context, site: SiteState) -> None:
    site.outage, site.reached = None, True
    if since := context.store.facts("outage").get(site.key):
        context.store.drop_fact("outage", site.key)
        seconds = round(time.time() - float(since), 1)
        context.say_of_site(site, "resource_up", f"{site.name.schedd} is back after {span(seconds)}.", seconds=seconds)
    review_site(context, site)


def review_site(context: Context, site: SiteState) -> None:
    for resource in list(site.resources.values()):
        review(context, resource)


def review(context: Context, resource: Resource) -> None:
    health, resource.reason = resource.judge()
    if health is resource.health:
        return
    resource.health, resource.since = health, time.time()
    owner, schedd = resource.identity.owner, resource.site.name.schedd
    if health is Health.DOWN:
        resource.since = resource.site.down_since
    elif health is Health.DENIED:
        if context.is_news("denied", resource.key, str(resource.since)):
            message = f"The credential of {owner} is no good for {schedd}."
            context.say_of_resource(resource, "resource_denied", message, reason=resource.reason)
        resource.since = float(context.store.facts("denied")[resource.key])
    elif health is Health.UP and (since := context.store.facts("denied").get(resource.key)):
        context.store.drop_fact("denied", resource.key)
        seconds = round(resource.since - float(since), 1)
        message = f"{schedd} accepts the credential of {owner} again, after {span(seconds)}."
        context.say_of_resource(resource, "resource_up", message, seconds=seconds)
    context.resource_changed(resource)
