"""`diagnose`. It runs in the caller's own process, so only root can try another's credential."""

import asyncio
import contextlib
import os
import pwd
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from gridmanager.access_point.requests import Describe, ReadJobsAt
from gridmanager.bindings.requests import DescribeCredential, Inspect
from gridmanager.core.credentials import NO_CREDENTIAL, Identity
from gridmanager.core.diagnose_stage import Stage
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.health import Health
from gridmanager.core.ids import MalformedError, Site
from gridmanager.core.verdicts import BAD, Verdict
from gridmanager.drivers import GRID_TYPES, identity_at, location_of, parse_resource
from gridmanager.drivers.interface import Target
from gridmanager.drivers.requests import Diagnose, Locate
from gridmanager.service.api.protocol import Exit, RefusalError
from gridmanager.service.api.views import Json
from gridmanager.service.calls import Calls
from gridmanager.service.settings_in_force import SettingsInForce
from gridmanager.settings.schema import Settings
from gridmanager.workers.children import Children

NO_DAEMON = "no daemon answers, and only a daemon has the jobs' outcomes"
# A site may let us read and not write, or refuse both for a reason that only the attempt to write brings out.
_TRIED_DESPITE = {"write": "read"}


class Judged(NamedTuple):
    """A verdict as `status` gives it. With no `owner` it is the whole site's."""

    verdict: Verdict
    reason: str
    since: str
    samples: list[Json]
    owner: str | None = None
    group: str | None = None

    def __str__(self) -> str:
        samples = (
            f" Job {each['remote_id'] or '?'} at the site (ours {each['job']}): {each['reason']}."
            for each in self.samples
        )
        return f"{f'group {self.group} is ' if self.group else ''}{self.verdict}: {self.reason}.{''.join(samples)}"


@dataclass
class Diagnosis:
    """`jobs` are those that a stage which fails holds up. With no `verdicts`, `unjudged` says why."""

    site: Site
    identity: Identity
    has_others: bool  # Some jobs there have another identity.
    stages: list[Stage]
    verdicts: list[Judged]
    unjudged: str
    down_since: str | None
    jobs: int

    @property
    def judged(self) -> Judged | None:
        return next(iter(self.verdicts), None)

    @property
    def verdict_stage(self) -> Stage:
        if self.judged is None:
            return Stage("verdict", None, self.unjudged)
        return Stage("verdict", self.judged.verdict not in BAD, " ".join(dict.fromkeys(map(str, self.verdicts))))


def diagnose(
    settings: Settings, resource: str, owner: str | None, credential: Path | None, known: Json | None
) -> Diagnosis:
    """`known` is the daemon's status, if one answers."""
    if owner is not None and not _is_account(owner):
        raise RefusalError(Exit.USAGE, f"--owner {owner!r}: this host has no such account")

    async def run() -> Diagnosis:
        with contextlib.closing(Children()) as children:
            await (in_force := SettingsInForce(settings, children)).read()
            return await _Diagnosis(settings, Calls(children, in_force), known).run(resource, owner, credential)

    return asyncio.run(run())


class _Diagnosis:
    def __init__(self, settings: Settings, calls: Calls, known: Json | None) -> None:
        self._settings, self._calls = settings, calls
        self._known: list[Json] | None = known["resources"] if known else None
        self._sites: list[Json] = known.get("sites", []) if known else []
        self._me = _account(os.geteuid())

    async def run(self, text: str, owner: str | None, credential: Path | None) -> Diagnosis:
        site, users = await self._find(text)
        rows = [row for row in self._known or () if parse_resource(row["resource"]) == site]
        identity = await self._choose(users, rows, owner, str(credential.absolute()) if credential else None)
        if os.geteuid() and identity.owner != self._me and identity.credential is None:
            raise RefusalError(Exit.BAD_NEWS, f"only root may try a site as {identity.owner}, not {self._me}")
        if identity.owner != self._me and not _is_account(identity.owner):
            raise RefusalError(
                Exit.UNKNOWN, f"could not try {site.schedd}: this host has no account {identity.owner!r}"
            )
        stages = await self._stages(Target(identity, site))
        whole = next((row for row in self._sites if parse_resource(row["resource"]) == site), None)
        own = [row for row in rows if _is_of(row, identity)]
        down = [row for row in (whole, *own) if row and row["state"] in (Health.DOWN, Health.DENIED)]
        return Diagnosis(
            site,
            identity,
            has_others=bool(users.keys() - {identity}),
            stages=stages,
            verdicts=_judged(whole, own, identity.owner),
            unjudged=NO_DAEMON if self._known is None else _why_unjudged(whole),
            down_since=down[0]["since"] if down else None,
            jobs=down[0]["jobs"] if down else users[identity],
        )

    async def _find(self, text: str) -> tuple[Site, Counter[Identity]]:
        """The site, and how many jobs each identity has there."""
        try:
            sites = {parse_resource(text)}
        except MalformedError as error:
            if len(text.split()) != 1 or not text.strip().isprintable():
                raise RefusalError(Exit.USAGE, f"{error}. Give a site's name, or a whole GridResource") from None
            listed = (parse_resource(row["resource"]) for row in self._known or ())
            sites = {site for site in listed if site.is_called(text)}
            whole = False
        else:
            whole = True
        name = min(next(iter(sites)).names, key=len) if sites else text.strip()
        users: dict[Site, Counter[Identity]] = {site: Counter() for site in sites}
        local, timeout = self._settings.local, self._settings.poll.timeout
        schedd = await self._calls.children.call(Describe(local.schedd), None, None, timeout)
        if not isinstance(schedd, Failure):
            self._calls.children.local_address = schedd.address
            read = await self._calls.children.call(
                ReadJobsAt(name.partition(":")[0], self._settings.our_jobs()), None, None, timeout
            )
            for job in () if isinstance(read, Failure) else read.jobs:
                site = location_of(job).site
                if site and (site in sites if whole else site.is_called(name)):
                    users.setdefault(site, Counter())[identity_at(site, job)] += 1
        if len(users) != 1:
            which = f"it could be {' or '.join(sorted(map(str, users)))}" if users else "no job is known to use it"
            raise RefusalError(Exit.USAGE, f"site {text!r}: {which}; give the whole GridResource")
        return users.popitem()

    async def _choose(
        self, users: Counter[Identity], rows: list[Json], owner: str | None, path: str | None
    ) -> Identity:
        """Of those that fit, the caller's own, or else one that is in trouble, or else the busiest."""

        def rank(name: str, credential: str | None) -> tuple[bool, bool]:
            mine = [row for row in rows if (row["owner"], row["credential"]) == (name, credential)]
            return name == self._me, any(row["state"] != "up" or row["verdict"] in BAD for row in mine)

        if owner is None and os.geteuid():
            owner = self._me
        fitting = [
            each for each in users if owner in (None, each.owner) and (path is None or path in (each.token, each.proxy))
        ]
        if fitting:
            found = max(fitting, key=lambda each: (rank(each.owner, each.credential), users[each]))
            return Identity(found.owner, proxy=path) if path and path == found.proxy else found
        pairs = [(row["owner"], row["credential"]) for row in rows if owner in (None, row["owner"])]
        if pairs := [pair for pair in pairs if path in (None, pair[1])]:
            owner, path = max(pairs, key=lambda pair: rank(*pair))
        if owner is None and path:
            with contextlib.suppress(OSError):
                owner = _account(os.stat(path).st_uid)
        as_proxy = Identity(owner or self._me, proxy=path)
        if path is None:
            return as_proxy
        request, timeout = Inspect([as_proxy], [False]), self._settings.poll.timeout
        seen = await self._calls.children.call(request, self._as(as_proxy), None, timeout)
        return as_proxy if not isinstance(seen, Failure) and seen[0].proxy_expiry else Identity(as_proxy.owner, path)

    def _as(self, identity: Identity) -> str | None:
        return None if identity.owner == self._me else identity.owner

    async def _stages(self, target: Target) -> list[Stage]:
        site, stages = target.site, list[Stage]()
        grid_type, timeout = GRID_TYPES[site.grid_type], self._settings.for_site(site).poll.timeout
        call, owner = self._calls.children.call, self._as(target.identity)
        credential = await call(DescribeCredential(target.identity), owner, None, timeout)
        _require_tried(site, credential)
        if isinstance(credential, Failure):
            credential = Stage("credential", False, credential.reason)
        elif grid_type.needs_credential and credential.ok is None:
            credential = Stage("credential", False, f"{NO_CREDENTIAL}: give --credential")
        for name in grid_type.stages:
            failed = [each.stage for each in stages if each.ok is False and each.stage != _TRIED_DESPITE.get(name)]
            result: Stage | Failure
            if name == "credential":
                result = credential
            elif failed or (name == "certificate" and credential.ok is False and grid_type.directory):
                result = Stage(name, None, f"not reached, since {(failed or ['credential'])[0]} fails")
            elif name == grid_type.directory:
                # A bad credential is a stage of its own, and a directory is open to all.
                asking = target if credential.ok is not False else Target(Identity(target.identity.owner), site)
                found = await call(Locate(asking), owner, None, timeout)
                if isinstance(found, str):
                    target = msgspec.structs.replace(target, address=found)
                result = (
                    found if isinstance(found, Failure) else Stage(name, True, f"it lists {site.schedd} at {found}")
                )
            else:
                result = await call(Diagnose(target, name), owner, None, timeout)
            _require_tried(site, result)
            stages.append(Stage(name, False, result.reason) if isinstance(result, Failure) else result)
        return stages


def _require_tried(site: Site, result: Stage | Failure) -> None:
    """A failure of this host, or a crash of our own child, is nothing for a ticket."""
    if isinstance(result, Failure) and result.cause is Cause.CRASHED:
        raise RefusalError(Exit.UNKNOWN, f"could not try {site.schedd}: {result.reason}")


def _why_unjudged(site: Json | None) -> str:
    if suspicion := site and site.get("suspicion"):
        return f"our jobs elsewhere have yet to show whose fault it is that, {suspicion}"
    return "too few of our jobs have ended there lately to say"


def _judged(site: Json | None, rows: list[Json], owner: str) -> list[Judged]:
    """The bad verdicts, the widest first, or else another. `rows` are the resources of the credential that is tried."""
    troubles = [each for each in site["troubles"] if each["owner"] == owner] if site else []
    found = [
        *([_of(site)] if site and site["verdict"] else []),
        *(_of(each, owner) for row in rows for each in (*row["groups"], row) if each["verdict"]),
        *(
            Judged(Verdict(each["what"]), each["reason"], each["since"], [], owner)
            for each in troubles
            if each["what"] in BAD and not each["credential"]
        ),
    ]
    return [each for each in found if each.verdict in BAD] or [
        *(each for each in found if each.verdict is Verdict.BAD_JOBS),
        *found,
    ][:1]


def _of(row: Json, owner: str | None = None) -> Judged:
    verdict = Verdict(row["verdict"])
    return Judged(verdict, row["verdict_reason"], row["verdict_since"], row["samples"], owner, row.get("group"))


def _is_of(row: Json, identity: Identity) -> bool:
    return (row["owner"], row["credential"]) == (identity.owner, identity.credential)


def _is_account(name: str) -> bool:
    try:
        return bool(pwd.getpwnam(name))
    except (KeyError, ValueError):
        return False


def _account(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"
