"""What the driver asks an ARC CE. `driver.py` has what it does to copies there."""

import math
import time
import zlib
from collections.abc import Collection, Mapping
from functools import cached_property

import msgspec

from gridmanager.bindings import credentials
from gridmanager.bindings.credentials import Credential
from gridmanager.core.failures import CallError, Cause, Failure
from gridmanager.core.ids import job_of, submitter_of
from gridmanager.core.jobs import RemoteAd, Status
from gridmanager.drivers.arc import states
from gridmanager.drivers.arc.connection import Connection, HttpError, in_parallel
from gridmanager.drivers.arc.rest import Info, Rest
from gridmanager.drivers.interface import Answer, Driver, Known

MOST_CHECKS = 100  # Of one call, for whether a copy has its input. Each takes two requests.
MOST_STRANGERS = 2000  # Jobs that one poll asks about only to learn whose they are.
LIST_EVERY = 10  # Polls.
_NO_JOB = "gridmanager-ping"


class _PollState(msgspec.Struct, array_like=True):
    """Of the user's jobs at the site that no local job points to: ours, and checksums of the ids of the others."""

    ours: set[str] = set()
    others: set[int] = set()
    until_listing: int = 0  # Polls.
    unlisted: str | None = None  # Why the last listing failed.


class ArcSite(Driver):
    @cached_property
    def credential(self) -> Credential:
        return credentials.load(self.target.identity)

    @cached_property
    def rest(self) -> Rest:
        return Rest(Connection(self.target.site.key, self.credential))

    def view(self) -> str:
        return self.credential.user

    def ping(self, write: bool) -> None:
        try:
            self._ping(write)
        except CallError as error:
            if error.failure.cause is not Cause.CUT_SHORT or self.credential.token or not self._hangs_up_on_proxy():
                raise
            raise CallError(Failure(Cause.DENIED, "it hangs up when it is shown the proxy")) from None

    def _ping(self, write: bool) -> None:
        self.rest.states([_NO_JOB])
        try:
            if write:
                self.rest.submit([])
        except HttpError as error:
            if error.failure.cause not in (Cause.FULL, Cause.REJECTED):  # It judges the credential first.
                raise

    def _hangs_up_on_proxy(self) -> bool:
        """The alert with which TLS refuses a proxy is often lost as the connection is reset."""
        try:
            Connection(self.target.site.key, Credential("")).ask("GET", "/jobs")
        except CallError as error:
            if not isinstance(error, HttpError):
                return False
        try:
            self._ping(write=False)
        except CallError as error:
            return error.failure.cause in (Cause.CUT_SHORT, Cause.DENIED)
        return False

    def poll(self, submitters: Collection[str], limit: int, known: Known) -> Answer:
        """The jobs are asked for by id. Now and then a listing finds the copies that no job points to.

        That poll has a new connection too, since only its first request shows that the credential is still taken.
        """
        driver_state = (
            msgspec.msgpack.decode(known.driver_state, type=_PollState) if known.driver_state else _PollState()
        )
        is_put_off = driver_state.unlisted and known.listing_may_take is not None
        if lists := (known.afresh and not is_put_off) or not driver_state.until_listing:
            self.rest.connection.hang_up()
        answer = self.look(known.copies, known)
        ours = None
        try:
            if lists:
                with self.rest.connection.until(answer.asked_at + (known.listing_may_take or math.inf)):
                    ours, driver_state = self._list(submitters, limit, known, driver_state)
        except CallError as error:
            if known.listing_may_take is None or error.failure.cause is Cause.DENIED:
                raise
            driver_state.unlisted, driver_state.until_listing = error.failure.reason, LIST_EVERY
        if ours is None:
            ours = self.rest.infos(driver_state.ours - known.copies.keys())
            driver_state.ours, driver_state.until_listing = set(ours), driver_state.until_listing - 1
        answer.unlisted = driver_state.unlisted
        answer.ads += self.copies(ours, {}).values()
        answer.driver_state = msgspec.msgpack.encode(driver_state)
        return answer

    def _list(
        self, submitters: Collection[str], limit: int, known: Known, driver_state: _PollState
    ) -> tuple[dict[str, Info], _PollState]:
        listing = self.rest.listing()
        if len(listing) > limit:
            raise CallError(Failure(Cause.TOO_LARGE, f"the site lists more than {limit:,} jobs (limits.reply)"))
        sums = {each: zlib.crc32(each.encode()) for each in listing.keys() - known.copies.keys() - known.uploading}
        strangers = [each for each, checksum in sums.items() if checksum not in driver_state.others][:MOST_STRANGERS]
        infos = self.rest.infos({*strangers, *driver_state.ours} - known.copies.keys() - known.uploading)
        ours = {each: info for each, info in infos.items() if submitter_of(_global_id(info) or "") in submitters}
        others = {sums[each] for each, info in infos.items() if info.proven and each in sums and each not in ours}
        others |= driver_state.others.intersection(sums.values())
        unplaced = any(each not in ours and checksum not in others for each, checksum in sums.items())
        return ours, _PollState(set(ours), others, 0 if unplaced else LIST_EVERY - 1)

    def look(self, remote_ids: Collection[str], known: Known) -> Answer:
        asked_at, site_statuses = time.monotonic(), known.copies
        said = self.rest.states([each for each in remote_ids if site_statuses.get(each)])
        plain = {
            each: site_status
            for each, told in said.items()
            if (site_status := states.without_proof(site_statuses[each], told))
        }
        doubtful = [each for each in remote_ids if each not in plain and (each in said or not site_statuses.get(each))]
        ads = [self._ad(each, site_status) for each, site_status in plain.items()]
        ads += self.copies(self.rest.infos(doubtful), site_statuses).values()
        return Answer(asked_at, ads, view=self.view())

    def copies(self, infos: Mapping[str, Info], site_statuses: Mapping[str, str | None]) -> dict[str, RemoteAd]:
        """A copy with no known status may never have been started. Beyond MOST_CHECKS, those get no status."""
        ads, unsure = {}, []
        for remote_id, info in infos.items():
            known = site_statuses.get(remote_id)
            ad = ads[remote_id] = self._ad(remote_id, states.believed(known, info.site_status, info.proven))
            ad.global_id, ad.age = _global_id(info), int(time.time() - (info.submitted or time.time()))
            early = info.site_status in states.BEFORE_INPUT or not info.proven
            ran = info.exit_code is not None or info.failed_in not in ("", *states.BEFORE_INPUT)
            if (info.site_status in ("FAILED", "KILLED") and not ran) or (early and not known):
                unsure.append(ad)
        if not unsure:
            return ads
        for ad in unsure[MOST_CHECKS:]:
            ad.status = ad.site_status = None
        for ad, waits in in_parallel(lambda ad: self.rest.awaits_input(ad.id), unsure[:MOST_CHECKS]):
            if waits is None:
                ad.status = ad.site_status = None
            elif waits:
                ad.never_started, ad.status = True, Status.REMOVED if ad.output_ready else Status.HELD
        return ads

    def _ad(self, remote_id: str, site_status: str) -> RemoteAd:
        over = site_status in states.OVER
        return RemoteAd(
            remote_id,
            states.STATUSES[site_status],
            output_ready=over,
            kept=over,
            site_status=site_status,
            user=self.credential.user,
        )

    def remove(self, remote_ids: Collection[str]) -> tuple[dict[str, str], set[str]]:
        """The site does it in its own time. Returns its reason for each that it refuses, and those that it denies."""
        killed = self.rest.act("kill", remote_ids)
        refused = {row.id: row.reason for row in killed if row.code != "202"}
        cleaned = self.rest.act("clean", [each for each in remote_ids if each not in refused])
        refused |= {row.id: row.reason for row in cleaned if row.code != "202"}
        return refused, set(remote_ids) - {row.id for row in killed}

    def discard(self, submitters: Collection[str], copies: Mapping[str, str | None], reason: str) -> list[str]:
        there = [each for each, info in self.rest.infos(copies).items() if _global_id(info) in (None, copies[each])]
        refused, denied = self.remove(there)
        return [each for each in copies if each not in refused and each not in denied]


def _global_id(info: Info) -> str | None:
    """We name each copy after its job. The stock gridmanager names none."""
    return info.name if info.name and job_of(info.name) else None
