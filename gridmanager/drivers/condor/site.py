"""What the driver asks a remote schedd. `driver.py` has what it does to copies there."""

import contextlib
import re
import socket
import time
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby

import htcondor2

from gridmanager.bindings import attributes, handshake
from gridmanager.bindings.ads import Ad, ending, job_id, remote_ad, text
from gridmanager.bindings.collector import LOCATION, find_schedd, full_name
from gridmanager.bindings.configuration import override
from gridmanager.bindings.errors import classify
from gridmanager.bindings.expressions import among, submitted_by
from gridmanager.bindings.queue import LONGEST_HISTORY_CONSTRAINT, Queue
from gridmanager.core.causes import node_name
from gridmanager.core.failures import CallError, Cause, Failure, clipped
from gridmanager.core.ids import split_id
from gridmanager.core.jobs import Ending, RemoteAd, Status
from gridmanager.drivers.condor import probes, shared_port
from gridmanager.drivers.condor.names import REMOTE_ID
from gridmanager.drivers.interface import Answer, Driver, Known, Target

_HOST_AND_PORT = re.compile(r"(\[[\w:.]+\]|[\w.-]+):(\d{1,5})", re.ASCII)
# After a site has lost its spool, one of its own users' jobs may have the id that ours had.
_SENT_BY_A_SCHEDD = "(SubmitterGlobalJobId =!= undefined || SubmitterId =!= undefined)"
_NODE = ("RemoteHost", "LastRemoteHost")


def node_of(copy: Ad) -> str | None:
    """A CE's job router copies neither attribute back from its batch system."""
    return next(filter(None, (node_name(text(copy, name)) for name in _NODE)), None)


def _own_address(schedd: str) -> str | None:
    """HTCondor's tools take `<address>` and `host:port` in place of a name, and then ask no collector."""
    if schedd.startswith("<"):
        return schedd
    if not (found := _HOST_AND_PORT.fullmatch(schedd)):
        return None
    host = found[1].strip("[]")
    try:
        family, *_, place = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise CallError(Failure(Cause.NOT_LISTED, clipped(f"the host name {host} is unknown"))) from None
    number = f"[{place[0]}]" if family == socket.AF_INET6 else place[0]
    return f"<{number}:{found[2]}?alias={host}>"


class RemoteSchedd(Driver):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.queue = Queue(target.address, target.identity)

    def locate(self) -> str:
        site = self.target.site
        if own := _own_address(site.schedd):
            return own
        presented = self.queue.presents(reading=True)
        try:
            with handshake.explained(over_tls=bool(presented and presented.credential)):
                found = find_schedd(htcondor2.Collector(site.pool), site.schedd)
        except CallError as error:
            if error.failure.cause in (Cause.DENIED, Cause.UNTRUSTED):
                raise CallError(Failure(error.failure.cause, clipped(f"at its collector, {error}"))) from None
            raise
        address = found and text(found, "MyAddress")
        if not address or not address.isprintable():
            raise CallError(Failure(Cause.NOT_LISTED, clipped(f"not in its collector at {site.pool}")))
        return address

    def ping(self, write: bool) -> None:
        try:
            if write:
                override("SEC_CLIENT_AUTHENTICATION", "REQUIRED")  # As for any write, though a ping could do without.
                self.queue.takes_writes()
            self.queue.answers()
        except CallError as error:
            was_dropped = error.failure.cause is Cause.TIMED_OUT and not error.failure.local
            if was_dropped and shared_port.has_no_schedd(self.target.address):
                raise CallError(shared_port.NOT_RUNNING) from None
            raise
        self._rule_out_stranger()

    def probe(self, submitters: Collection[str]) -> list[int]:
        return probes.counts(self.queue, submitters)

    def changes_since(self, submitters: Collection[str], cursor: int, limit: int) -> Answer:
        return probes.listing(self.queue, f"{probes.changed_since(cursor)} && {submitted_by(submitters)}", limit)

    def poll(self, submitters: Collection[str], limit: int, known: Known) -> Answer:
        answer = probes.listing(self.queue, submitted_by(submitters), limit)
        if not answer.ads:
            self._rule_out_stranger()
            answer.cursor = 0  # Whatever it has later is news.
        return answer

    def look(self, remote_ids: Collection[str], known: Known) -> Answer:
        answer = self._select(remote_ids)
        self.prove_name()  # Even if none is absent: another job under one of the ids would count as an absence.
        answer.ads += self.removed_unstarted({*known.unstarted} - {ad.id for ad in answer.ads})
        return answer

    def removed_unstarted(self, remote_ids: Collection[str]) -> list[RemoteAd]:
        """Those of these absent copies that the history shows never to have run.

        Ours stay in the queue as proof of that. Those of condor_gridmanager leave as soon as their input is cut off.
        """
        try:
            endings = self._history(remote_ids, _SENT_BY_A_SCHEDD) if remote_ids else []
        except CallError:
            return []  # With no proof they count as lost, which takes a person.
        latest = {each.id: each for each in reversed(endings) if each.id in remote_ids}
        return [
            RemoteAd(each.id, Status.REMOVED, each.global_id, never_started=True)
            for each in latest.values()
            if each.never_started and each.global_id
        ]

    def look_unproven(self, remote_ids: Collection[str]) -> Answer:
        """Like `look`, but only its silence about an id can be trusted, not another job under it."""
        answer = self._select(remote_ids)
        if len(answer.ads) < len(remote_ids):
            self.prove_name()
        return answer

    def _select(self, remote_ids: Collection[str]) -> Answer:
        asked_at = time.monotonic()
        ads = [remote_ad(ad) for ad in self.queue.select(remote_ids, attributes.DETAILED, _SENT_BY_A_SCHEDD)]
        for ad in ads:
            if ad.routed_from and not REMOTE_ID.fullmatch(ad.routed_from):
                ad.routed_from = None
        return Answer(asked_at, ads)

    def _rule_out_stranger(self) -> None:
        """Raises only if the schedd gives another name. One that won't give any can still be followed."""
        try:
            self.prove_name()
        except CallError as error:
            if error.failure.cause is Cause.NOT_LISTED:
                raise

    def prove_name(self) -> None:
        """Another schedd may have taken over the address, and of course it has none of our jobs."""
        address = self.target.address
        with self.queue.calling(reading=True):
            try:
                own = htcondor2.Collector(address).query(htcondor2.AdType.Schedd, None, LOCATION)
            except htcondor2.HTCondorException as error:
                raise CallError(
                    Failure(Cause.CUT_SHORT, f"no word of its name: {classify(str(error)).reason}")
                ) from None
        for ad in own:
            name = (text(ad, "Name") or "").lower()
            # One that gives another address for itself stands behind an alias or a relay, and has taken over nothing.
            same_port = (text(ad, "MyAddress") or "").partition("?")[0] == address.partition("?")[0]
            if same_port and not self._goes_by(name):
                raise CallError(Failure(Cause.NOT_LISTED, clipped(f"the schedd at its address is now {name}")))

    def _goes_by(self, name: str) -> bool:
        meant = self.target.site.schedd
        if meant.startswith("<") or _HOST_AND_PORT.fullmatch(meant):  # Whoever listens there is the one that is meant.
            return True
        return f"{name}.".startswith(f"{meant.lower()}.") or name == full_name(meant).lower()

    def endings(self, submitters: Collection[str], remote_ids: Collection[str]) -> list[Ending]:
        return self._history(remote_ids, submitted_by(submitters))

    def nodes(self, submitters: Collection[str], remote_ids: Collection[str]) -> dict[str, str]:
        ours, names = submitted_by(submitters), ("ClusterId", "ProcId", *_NODE)
        ads = self.queue.fetch(remote_ids, names, ours)
        if left := {*remote_ids} - ads.keys():
            with contextlib.suppress(CallError):  # It may keep no history.
                ads = {job_id(ad): ad for ad in reversed(self._records(left, ours, names))} | ads
        return {each: node for each, ad in ads.items() if (node := node_of(ad))}

    def _history(self, remote_ids: Collection[str], whose: str) -> list[Ending]:
        names = (*attributes.ENDING, *attributes.UNSTARTED, "SubmitterGlobalJobId")
        return [ending(ad, "SubmitterGlobalJobId") for ad in self._records(remote_ids, whose, names)]

    def _records(self, remote_ids: Collection[str], whose: str, names: Sequence[str]) -> list[Ad]:
        these, most = among(remote_ids), len(remote_ids)
        if len(these) > LONGEST_HISTORY_CONSTRAINT:
            clusters = [split_id(each)[0] for each in remote_ids]
            these, most = f"ClusterId >= {min(clusters)} && ClusterId <= {max(clusters)}", 2 * most
        return self.queue.history(f"{these} && {whose}", names, most)

    def let_leave(self, remote_ids: Collection[str]) -> None:
        """Lets copies that are over leave the site's queue."""
        self.queue.set(remote_ids, "LeaveJobInQueue", False)

    def remove(self, remote_ids: Collection[str], reason: str, where: str | None = None) -> dict[str, RemoteAd]:
        """Removes copies, and returns the ads of those that are still in the queue."""
        left = self._mark_removed(remote_ids, reason, where)
        self.let_leave(_kept_back(left))
        return left

    def _mark_removed(self, remote_ids: Collection[str], reason: str, where: str | None) -> dict[str, RemoteAd]:
        self.queue.act("Remove", remote_ids, reason, where)
        return {ad.id: ad for ad in self.look_unproven(remote_ids).ads}

    def _let_own_leave(self, remote_ids: list[str]) -> set[str]:
        """Returns those that the site refused. One of another owner's fails a whole edit; a cluster has one owner."""
        refused: set[str] = set()
        for _, same in groupby(sorted(remote_ids, key=split_id), key=lambda each: split_id(each)[0]):
            try:
                self.let_leave(cluster := list(same))
            except CallError as error:
                if error.failure.cause not in (Cause.REJECTED, Cause.DENIED):
                    raise
                refused.update(cluster)
        return refused

    def discard(self, submitters: Collection[str], copies: Mapping[str, str | None], reason: str) -> list[str]:
        ours = submitted_by(submitters)
        found = [remote_ad(ad) for ad in self.queue.select(copies, attributes.DETAILED, ours)]
        there = [ad.id for ad in found if ad.global_id in (None, copies[ad.id])]
        if len(there) < len(copies):
            self.prove_name()
        left = self._mark_removed(there, reason, ours)
        if refused := self._let_own_leave(_kept_back(left)):
            copies = {each: global_id for each, global_id in copies.items() if each not in refused}
        return [each for each in copies if each not in left or left[each].status is Status.REMOVED]


def _kept_back(ads: Mapping[str, RemoteAd]) -> list[str]:
    return [ad.id for ad in ads.values() if ad.status is Status.REMOVED and ad.kept]
