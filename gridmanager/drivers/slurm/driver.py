"""The driver for a Slurm cluster: what it does to copies. `site.py` has what it asks about them."""

import os
import time
from collections.abc import Collection, Iterable, Mapping
from shlex import quote

import msgspec

from gridmanager.bindings.ads import parse_ad
from gridmanager.core.diagnose_stage import Stage
from gridmanager.core.events import Field
from gridmanager.core.failures import CallError, Cause, Failure
from gridmanager.core.jobs import RemoteAd, Status
from gridmanager.core.plans.facts import WHOLE_LIFE, Result
from gridmanager.drivers import runs
from gridmanager.drivers.interface import Effort, Known, Results, Stream, Task
from gridmanager.drivers.slurm import diagnose_stages, ends, job, marks, output, sandboxes
from gridmanager.drivers.slurm.cluster import Cluster, is_going
from gridmanager.drivers.slurm.commands import Row, split
from gridmanager.drivers.slurm.names import REMOTE_ID, sandbox_in
from gridmanager.drivers.slurm.shell import quoted
from gridmanager.drivers.slurm.site import SlurmSite, is_record_of, may_be_ours
from gridmanager.drivers.slurm.submission import Submission, proxy_of, sandbox_for

_NOT_REMOVED = "the cluster did not remove it"
_UNKNOWN = "the cluster has yet to say whether it has started or ended"
_REMOVE = 'gm_remove() { rm -rf -- "$1"; rmdir -- "${1%/*}" "${1%/*/*}"; } 2>/dev/null'


class SlurmDriver(SlurmSite):
    _submission: Submission

    def diagnose(self, stage: str) -> Stage:
        return diagnose_stages.diagnose(self, stage)

    def tail(self, task: Task, stream: Stream, most: int) -> bytes:
        ad = parse_ad(task.ad)
        folder = output.folder_word(task.local, ad) if self.login else quote(job.local_folder(ad))
        path = quote(os.path.join(".", job.stream_at(ad, stream, "", bool(self.login))))
        with self.cluster() as cluster:
            cluster.shell.send(
                f"(cd {folder} && [ -f {path} ] && tail -c {most:d} {path}); s=$?; gm_part; echo $s; gm_part"
            )
            end, status = cluster.shell.data(), cluster.shell.part()
        if status.strip() != "0":
            raise CallError(
                Failure(Cause.REJECTED, "the cluster has no such file: the job has not started, or keeps none")
            )
        return end

    def prepare(self, tasks: Collection[Task], spool: str | None) -> Results:
        self._submission = Submission(self)
        return self._submission.prepare(tasks, spool)

    def create(self, budget: int, effort: Effort) -> Results:
        return self._submission.create(budget, effort)

    def start(self, tasks: Collection[Task]) -> Results:
        return self._submission.start(tasks)

    def inspect(self, tasks: Collection[Task]) -> Results:
        """The poll has told all that Slurm knows. Only a hold is confirmed, since we may just have released it."""
        if held := [task for task in tasks if task.copy and task.copy.hold]:
            with self.cluster() as cluster:
                yield from ((task.local.id, Result(ad, _run(task, ad))) for task, ad in self._found(cluster, held)[1])
        for task in tasks:
            if task.copy and not task.copy.hold:
                yield task.local.id, Result(task.copy, _run(task, task.copy), unasked=True)

    def release(self, tasks: Collection[Task]) -> Results:
        with self.cluster() as cluster:
            _, failure = cluster.release([ad.id for _, ad in self._found(cluster, tasks)[1] if ad.hold])
            for task, ad in self._found(cluster, tasks)[1]:
                yield task.local.id, Result(ad, trouble=failure.reason if failure and ad.hold else None)

    def _found(self, cluster: Cluster, tasks: Collection[Task]) -> tuple[dict[str, Row], list[tuple[Task, RemoteAd]]]:
        """The queue, and the copies that are these jobs'."""
        known = Known({task.remote_id: task.local.grid_site_status for task in tasks}, exit_files=_exit_files(tasks))
        ads = self.copies(cluster, rows := cluster.queue(known.copies), known.copies, known)
        pairs = ((task, ads.get(task.remote_id)) for task in tasks)
        return rows, [(task, ad) for task, ad in pairs if ad and ad.is_copy_of(task.local.global_id)]

    def cancel(self, tasks: Collection[Task]) -> Results:
        with self.cluster() as cluster:
            rows, found = self._found(cluster, tasks)
            live = [
                ad.id for _, ad in found if (ad.status and not ad.output_ready) or (ad.id in rows and not ad.status)
            ]
            rows = cluster.cancel(live)
            alive = {each for each in live if each in rows and not is_going(rows[each])}
            self._clear_away(cluster, [task for task in tasks if task.remote_id not in alive])
        return ((task.local.id, Result(trouble=_NOT_REMOVED)) for task in tasks if task.remote_id in alive)

    def withdraw(self, tasks: Collection[Task]) -> Results:
        with self.cluster() as cluster:
            rows, found = self._found(cluster, tasks)
            live = [(task, ad) for task, ad in found if ad.id in rows and not is_going(rows[ad.id])]
            rows |= cluster.cancel([ad.id for task, ad in live if _is_forced(task)])
            waiting = [ad.id for task, ad in live if not _is_forced(task) and ad.status is not Status.RUNNING]
            rows |= cluster.cancel_if_waiting(waiting)
            results = {task.local.id: self._withdrawn(task, ad, rows.get(ad.id)) for task, ad in found}
            staying = {each for each, result in results.items() if not (result.copy and _is_gone(result.copy))}
            self._clear_away(cluster, [task for task in tasks if task.local.id not in staying])
        return iter(results.items())

    def _withdrawn(self, task: Task, before: RemoteAd, row: Row | None) -> Result:
        ad = self.ad(row, task.local.grid_site_status) if row else before
        if row and row.state in ("CANCELLED", "COMPLETING") and (_is_forced(task) or _was_waiting(row)):
            ad.status, ad.site_status = Status.REMOVED, "REMOVED"
        return Result(ad) if ad.status else Result(trouble=_UNKNOWN)

    def cancel_unstarted(self, tasks: Collection[Task]) -> Results:
        with self.cluster() as cluster:
            found = self._found(cluster, tasks)[1]
            rows = cluster.cancel(
                [ad.id for _, ad in found if ad.never_started and ad.status is Status.HELD], only_pending=True
            )
        for task, ad in found:
            yield task.local.id, Result(self.ad(rows[ad.id], None) if ad.never_started and ad.id in rows else ad)

    def discard(self, submitters: Collection[str], copies: Mapping[str, str | None], reason: str) -> list[str]:
        """A later copy of the same job has the same sandbox, so that goes only if it has this one's exit file."""
        with self.cluster() as cluster:
            rows = cluster.queue(filter(REMOTE_ID.fullmatch, copies))
            there = {each: rows[each] for each in copies if each in rows and self._is_copy(rows[each], copies[each])}
            rows = cluster.cancel([each for each, row in there.items() if not ends.has_ended(row)])
            gone = [each for each in copies if each not in there or each not in rows or is_going(rows[each])]
            lines = [_REMOVE]
            for each, global_id in ((each, copies[each] or "") for each in gone if copies[each]):
                name, sandbox = (
                    marks.exit_file("", global_id, split(each)[0]),
                    output.sandbox_word(sandbox_for(global_id)),
                )
                lines += [f"[ ! -e {sandbox}/{name} ] || gm_remove {sandbox}"] * bool(self.login)
                lines += [f"rm -f -- {quote(os.path.join(there[each].folder, name))}"] if each in there else []
            cluster.shell.send("\n".join([*lines, "gm_part"]))
            cluster.shell.part()
        return gone

    def _is_copy(self, row: Row, global_id: str | None) -> bool:
        if marked := self.ad(row, None).global_id:
            return marked == global_id
        return may_be_ours(row, None) or bool(global_id and row.name == marks.job_name(global_id))

    def fetch_output(self, tasks: Collection[Task], staging_name: str) -> Results:
        """The controller's word came with the poll. Accounting adds the usage, or stands in for it."""
        with self.cluster() as cluster:
            paths, finished = _exit_files(tasks), []
            texts, accounts = cluster.exit_files(paths), cluster.accounts(task.remote_id for task in tasks)
            for task in tasks:
                account = accounts.get(task.remote_id)
                if account and not is_record_of(account, paths.get(task.remote_id, "")):
                    account = None
                if task.copy is None or task.copy.status is not Status.COMPLETED:
                    yield task.local.id, Result(task.copy, trouble=None if task.copy else _UNKNOWN, unasked=True)
                elif end := ends.end_of(_last_word(task.copy, account), texts.get(task.remote_id, "")):
                    finished.append(output.Finished(task.local, task.remote_id, parse_ad(task.ad), end))
                else:
                    yield task.local.id, Result(trouble="the cluster has yet to say how it ended", blameless=True)
            if self.login:
                yield from output.fetch(cluster.shell, finished, staging_name)
            else:
                yield from ((each.local.id, output.here(each)) for each in finished)

    def purge(self, tasks: Collection[Task]) -> Results:
        with self.cluster() as cluster:
            self._clear_away(cluster, tasks)
        return iter(())

    def _clear_away(self, cluster: Cluster, tasks: Collection[Task]) -> None:
        """A folder that the job named stays. A job that has let go of its copy has no sandbox id."""
        lines = [_REMOVE]
        for remote_id, path in _exit_files(tasks).items():  # A script that was killed has not let go of its inputs.
            lines.append(f"rm -f -- {quoted([path, marks.user_of_inputs(os.path.dirname(path), split(remote_id)[0])])}")
        for task in tasks if self.login else ():
            sandbox = sandbox_in(task.local.grid_job_id) or sandbox_for(task.local.global_id)
            lines.append(f"gm_remove {output.sandbox_word(sandbox)}")
        cluster.shell.send("\n".join([*lines, "gm_part"]))
        cluster.shell.part()

    def refresh_credential(self, tasks: Collection[Task]) -> Results:
        """On this host the job reads the file itself. Over ssh, the new one takes the old one's place in one step."""
        if not self.login:
            yield from ((task.local.id, Result(delegation=WHOLE_LIFE)) for task in tasks)
            return
        with self.cluster() as cluster:
            for task in tasks:
                ad = parse_ad(task.ad)
                if proxy := proxy_of(ad):
                    trouble = sandboxes.replace(cluster.shell, output.folder_word(task.local, ad), proxy)
                    yield task.local.id, Result(trouble=trouble, delegation=WHOLE_LIFE)


def _run(task: Task, copy: RemoteAd) -> dict[str, Field]:
    return runs.so_far(parse_ad(task.ad), copy.status, int(time.time()))


def _exit_files(tasks: Iterable[Task]) -> dict[str, str]:
    paths = {task.remote_id: task.local.exit_file or "" for task in tasks}
    return {each: path for each, path in paths.items() if marks.name_in(path, split(each)[0])}


def _last_word(copy: RemoteAd, account: Row | None) -> Row | None:
    if copy.end is None:
        return account
    row = msgspec.json.decode(copy.end, type=Row)
    if account and account.state == row.state:
        row.cpu, row.reason = account.cpu, account.reason or row.reason
    return row


def _was_waiting(row: Row) -> bool:
    return row.state == "CANCELLED" and not row.nodes


def _is_forced(task: Task) -> bool:
    return bool(task.local.intent and task.local.intent.stops_a_run)


def _is_gone(copy: RemoteAd) -> bool:
    return copy.status is Status.REMOVED and copy.output_ready
