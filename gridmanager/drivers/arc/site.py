"""What the driver asks an ARC CE. `driver.py` has what it does to copies there."""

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


class _Memo(msgspec.Struct, array_like=True):
    """Of the user's jobs at the site that no local job points to: ours, and checksums of the ids of the others."""

    ours: set[str] = set()
    others: set[int] = set()
    until_listing: int = 0  # Polls.


class ArcSite(Driver):
    @cached_property
    def credential(self) -> Credential:
        return credentials.load(self.target.identity)

    @cached_property
    def rest(self) -> Rest:
        return Rest(Connection(self.target.site.key, self.credential))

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
        memo = msgspec.msgpack.decode(known.memo, type=_Memo) if known.memo else _Memo()
        if lists := known.afresh or not memo.until_listing:
            self.rest.connection.hang_up()
        answer = self.look(known.copies, known)
        if lists:
            ours, memo = self._list(submitters, limit, known, memo)
        else:
            ours = self.rest.infos(memo.ours - known.copies.keys())
            memo = _Memo(set(ours), memo.others, memo.until_listing - 1)
        answer.ads += self.copies(ours, {}).values()
        answer.memo = msgspec.msgpack.encode(memo)
        return answer

    def _list(
        self, submitters: Collection[str], limit: int, known: Known, memo: _Memo
    ) -> tuple[dict[str, Info], _Memo]:
        listing = self.rest.listing()
        if len(listing) > limit:
            raise CallError(Failure(Cause.TOO_LARGE, f"the site lists more than {limit:,} jobs (limits.reply)"))
        sums = {each: zlib.crc32(each.encode()) for each in listing.keys() - known.copies.keys() - known.uploading}
        strangers = [each for each, checksum in sums.items() if checksum not in memo.others][:MOST_STRANGERS]
        infos = self.rest.infos({*strangers, *memo.ours} - known.copies.keys() - known.uploading)
        ours = {each: info for each, info in infos.items() if submitter_of(_global_id(info) or "") in submitters}
        others = {sums[each] for each, info in infos.items() if info.proven and each in sums and each not in ours}
        others |= memo.others.intersection(sums.values())
        unplaced = any(each not in ours and checksum not in others for each, checksum in sums.items())
        return ours, _Memo(set(ours), others, 0 if unplaced else LIST_EVERY - 1)

    def look(self, remote_ids: Collection[str], known: Known) -> Answer:
        asked_at, words = time.monotonic(), known.copies
        said = self.rest.states([each for each in remote_ids if words.get(each)])
        plain = {each: word for each, told in said.items() if (word := states.without_proof(words[each], told))}
        doubtful = [each for each in remote_ids if each not in plain and (each in said or not words.get(each))]
        ads = [self._ad(each, word) for each, word in plain.items()]
        ads += self.copies(self.rest.infos(doubtful), words).values()
        return Answer(asked_at, ads, view=self.credential.user)

    def copies(self, infos: Mapping[str, Info], words: Mapping[str, str | None]) -> dict[str, RemoteAd]:
        """A copy with no known word may never have been started. Beyond MOST_CHECKS, those are left with no status."""
        ads, unsure = {}, []
        for remote_id, info in infos.items():
            known = words.get(remote_id)
            ad = ads[remote_id] = self._ad(remote_id, states.believed(known, info.word, info.proven))
            ad.global_id, ad.age = _global_id(info), int(time.time() - (info.submitted or time.time()))
            early = info.word in states.BEFORE_INPUT or not info.proven
            ran = info.exit_code is not None or info.failed_in not in ("", *states.BEFORE_INPUT)
            if (info.word in ("FAILED", "KILLED") and not ran) or (early and not known):
                unsure.append(ad)
        if not unsure:
            return ads
        for ad in unsure[MOST_CHECKS:]:
            ad.status = ad.word = None
        for ad, waits in in_parallel(lambda ad: self.rest.awaits_input(ad.id), unsure[:MOST_CHECKS]):
            if waits is None:
                ad.status = ad.word = None
            elif waits:
                ad.never_started, ad.status = True, Status.REMOVED if ad.output_ready else Status.HELD
        return ads

    def _ad(self, remote_id: str, word: str) -> RemoteAd:
        over = word in states.OVER
        return RemoteAd(
            remote_id, states.STATUSES[word], output_ready=over, kept=over, word=word, user=self.credential.user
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
