"""Submits copies to Slurm. Each is held until its id is stored, so one that sbatch never told us of can't run."""

import json
import os
import re
import time
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from shlex import quote

from gridmanager.bindings import credentials
from gridmanager.bindings.ads import Ad, parse_ad, text
from gridmanager.bindings.configuration import configured
from gridmanager.core import attributes
from gridmanager.core.events import Field
from gridmanager.core.failures import CallError, Cause, Failure, clipped
from gridmanager.core.jobs import LocalJob, RemoteAd, Status
from gridmanager.core.plans.facts import Result
from gridmanager.drivers import files, runs, transfers
from gridmanager.drivers.interface import Effort, Results, Task
from gridmanager.drivers.slurm import blah, commands, job, marks, sandboxes, script
from gridmanager.drivers.slurm.cluster import Cluster
from gridmanager.drivers.slurm.names import PREFIX, sandbox_in
from gridmanager.drivers.slurm.shell import Ran, quoted
from gridmanager.drivers.slurm.site import SlurmSite
from gridmanager.drivers.transfers import STAGE_IN_FAILED, File, UnfitError

AT_ONCE = 4  # Calls of sbatch.
# Shares of the call's time-out.
BEGIN_WITHIN = 1 / 6  # After that, a slow controller is given no further job in this call.
SBATCH_WITHIN = 1 / 2  # With a full queue it would go on trying for two minutes.
LARGEST_SCRIPT = 2**22  # Bytes, as Slurm's max_script_size.
INPUT_PER_UNIT = 5_000_000  # Bytes.
MAY_HAVE_A_COPY = (
    "The job may be in Slurm already: condor_gridmanager was stopped as it submitted it, and has jobs in {}."
    " If squeue shows none for this job, release it."
)
_LATER = 123  # In place of sbatch's status, for a job whose turn did not come.
_SPOOLED = re.compile(r"/cluster[0-9]+\.proc[0-9]+\.subproc0/?$")
# It takes the script, the folder and seconds. Slurm hands sbatch's limits to the job, and a child's are tight.
_SBATCH = """gm_sbatch() (
    cd -- "$2" 2>/dev/null
    ulimit -S -d "$(ulimit -H -d)"
    gm_within "$3" "$gm_bin"sbatch --parsable --hold -D "$2" "$gm/$1"
)"""


@dataclass(eq=False)
class _Draft:
    """One with no `script` is a copy that the stock gridmanager has made."""

    local: LocalJob
    ad: Ad
    sandbox: str
    job: job.Job
    in_sandbox: bool
    uploads: list[File]
    options: list[str]
    variables: dict[str, str]
    proxy_expiry: int | None
    script: str = ""
    remote_id: str = ""

    @property
    def exit_file(self) -> str:
        return marks.exit_file(self.job.folder, self.local.global_id, commands.split(self.remote_id)[0])


class _BadProxyError(Exception):
    """The file may be in the midst of a renewal, so the job is tried again."""


def sandbox_for(global_id: str) -> str:
    return marks.sandbox_of(str(configured("COLLECTOR_HOST") or ""), global_id)


def proxy_of(ad: Ad) -> File | None:
    path = text(ad, "x509userproxy")
    return File(os.path.basename(path), os.path.join(transfers.iwd(ad), path)) if path else None


def adopt(cluster: Cluster, drafts: list[_Draft]) -> list[_Draft]:
    """The stock gridmanager may have been stopped between its sbatch and its note of the id.

    Its copy has no mark, and can be told only by a folder that is the job's alone. Returns the other jobs that may
    have such a copy, unless a person has since released them.
    """
    doubtful, unsure = [each for each in drafts if each.local.grid_job_id], []
    rows = sorted(cluster.queue([""] if doubtful else []).values(), key=lambda row: int(row.id))
    latest = {row.folder: row.id for row in rows if marks.is_stocks(row.command, row.name) and row.state != "CANCELLED"}
    for draft in doubtful:
        found = latest.get(draft.job.folder.rstrip("/"), "")
        if draft.in_sandbox or _SPOOLED.search(draft.job.folder):
            draft.remote_id = found
        elif found and not draft.local.released_by_a_person:
            unsure.append(draft)
    return unsure


class Submission:
    """One batch on its way."""

    def __init__(self, site: SlurmSite) -> None:
        self._site, self._config = site, blah.Config()
        self._waiting: deque[_Draft] = deque()
        self._made: dict[str, _Draft] = {}
        self._failure: Failure | None = None

    def prepare(self, tasks: Collection[Task], spool: str | None) -> Results:
        with self._site.cluster() as cluster:
            self._config, drafts = blah.read(cluster.shell), []
            for task in tasks:
                try:
                    drafts.append(self._draft(task, spool))
                except _BadProxyError as error:
                    yield task.local.id, Result(trouble=str(error))
                except UnfitError as error:
                    yield task.local.id, _unfit(error)
            unsure = adopt(cluster, drafts)
            yield from ((each.local.id, Result(unfit=MAY_HAVE_A_COPY.format(each.job.folder))) for each in unsure)
            drafts = [each for each in drafts if each not in unsure]
            for draft, hook in zip(drafts, self._run_hooks(cluster, drafts), strict=True):
                try:
                    draft.script = self._script(draft, hook)
                    self._waiting.append(draft)
                except UnfitError as error:
                    yield draft.local.id, _unfit(error)

    def _draft(self, task: Task, spool: str | None) -> _Draft:
        ad, local, config, over_ssh = parse_ad(task.ad), task.local, self._config, bool(self._site.login)
        sandbox = sandbox_in(local.grid_job_id) or sandbox_for(local.global_id)
        in_sandbox = over_ssh and not job.own_folder(ad)
        far_folder = job.own_folder(ad) or os.path.join(config.sandboxes, marks.sandbox_path(sandbox))
        proxy_expiry = _proxy_expiry(ad)
        wanted, uploads = job.read(ad, far_folder if over_ssh else job.local_folder(ad), spool, over_ssh), []
        if over_ssh:
            if text(ad, "OutputDestination"):
                raise UnfitError("it has an output_destination, and only files on this host can be written")
            transfers.outputs(ad, job.STREAMS)
            uploads = [*transfers.inputs(ad, spool), *filter(None, [proxy_of(ad)])]
            unlisted = {wanted.streams["In"], wanted.proxy} - {*wanted.inputs}  # The job is told where these are.
            inputs = (each for each in uploads if os.path.join(wanted.folder, each.name) not in unlisted)
            tops = dict.fromkeys(each.name.partition("/")[0] for each in inputs if not each.executable)
            wanted.inputs = [os.path.join(wanted.folder, each) for each in tops]
        else:
            _check_files(wanted, script.copied(wanted, config), files.transfers(ad, "Executable"))
        variables = job.hook_variables(ad, wanted, sandbox, config.passed) if config.hook else {}
        return _Draft(local, ad, sandbox, wanted, in_sandbox, uploads, job.options(ad), variables, proxy_expiry)

    def _run_hooks(self, cluster: Cluster, drafts: list[_Draft]) -> Iterator[Ran]:
        if not self._config.hook:
            return (Ran(0, "", "") for _ in drafts)
        calls = []
        for draft in drafts:
            lines = [
                *(f"{name}={quote(to)}" for name, to in draft.variables.items()),
                f". {quote(self._config.hook)}\n",
            ]
            calls.append(f'printf %s {quote(chr(10).join(lines))} >"$gm/hook"; gm_run /bin/bash "$gm/hook"')
        cluster.shell.send("\n".join([":", *calls]))
        return (cluster.shell.ran() for _ in drafts)

    def _script(self, draft: _Draft, hook: Ran) -> str:
        if hook.status:
            raise UnfitError(f"{self._config.hook} failed: {hook.complaint}")
        global_id, can_write = draft.local.global_id, bool(self._site.login) or os.access(draft.job.folder, os.W_OK)
        header = script.header(global_id, draft.options, hook.out, job.extra_lines(draft.ad), can_write)
        job.check_header(header)
        whole = header + script.body(draft.job, global_id, draft.sandbox, self._config)
        if len(whole) > LARGEST_SCRIPT:
            raise UnfitError(f"its script would be larger than {LARGEST_SCRIPT >> 20} MiB")
        return whole

    def create(self, budget: int, effort: Effort) -> Results:
        """The copies that Slurm took are started before its failure with the others is reported."""
        if self._failure:
            raise CallError(self._failure)
        drafts, began, self._made = [], time.monotonic(), {}
        while self._waiting and effort.units < max(budget, 1):
            drafts.append(draft := self._waiting.popleft())
            effort.units += 1 + sum(each.size for each in draft.uploads) // INPUT_PER_UNIT
        new, refused = [each for each in drafts if not each.remote_id], {}
        with self._site.cluster() as cluster:
            cluster.shell.send(self._submitting(new))
            for draft, ran in [(draft, cluster.shell.ran()) for draft in new]:
                draft.remote_id = commands.submitted(ran) or ""
                if ran.status == _LATER:
                    self._waiting.append(draft)
                elif not draft.remote_id:
                    refused[draft.local.id] = ran
            effort.seconds = time.monotonic() - began
            try:
                if refused:  # No list of Slurm's messages is whole, and no job may be held for an outage.
                    cluster.ping()
            except CallError as error:
                self._failure, refused = error.failure, {}
        yield from ((local_id, _refusal(ran)) for local_id, ran in refused.items())
        for draft in (each for each in drafts if each.remote_id):
            self._made[draft.local.id] = draft
            yield draft.local.id, self._created(draft, is_ours=draft in new)
        failures = (commands.failure_of("sbatch", ran) for ran in refused.values())
        if not self._made and (full := next((each for each in failures if each.cause is Cause.FULL), None)):
            raise CallError(full)

    def _submitting(self, drafts: list[_Draft]) -> str:
        """What an earlier attempt left in a sandbox goes. The upload makes it anew, once the job knows of its copy."""
        lines, calls, timeout = [_SBATCH], [], self._site.timeout
        if emptied := quoted(each.job.folder for each in drafts if each.in_sandbox):
            lines.append(f"rm -rf -- {emptied}")
        for index, draft in enumerate(drafts):
            name = marks.script_name(self._site.view(), draft.local.global_id)
            lines += [f'mkdir -p "$gm"/{quote(os.path.dirname(name))}'] * ("/" in name)
            lines.append(f'printf %s {quote(draft.script)} >"$gm"/{quote(name)} || exit')
            if self._config.debug_folder:
                kept = os.path.join(self._config.debug_folder, f"{marks.job_name(draft.local.global_id)}.debug")
                lines.append(f'mkdir -m 700 {quote(kept)}; cp "$gm"/{quoted([name, f"{kept}/submit.script"])}')
            call = f"gm_keep {index} gm_sbatch {quoted([name, draft.job.folder])} {SBATCH_WITHIN * timeout:g}"
            calls.append(
                f"if ((SECONDS < {BEGIN_WITHIN * timeout + 1:.0f})); then {call}; else gm_keep {index} gm_later; fi"
            )
        lines.append(f"gm_later() {{ return {_LATER}; }}; SECONDS=0")
        lines += (f"{{ {'; '.join(calls[lane::AT_ONCE])}; }} &" for lane in range(min(AT_ONCE, len(calls))))
        return "\n".join([*lines, "wait", *(f"gm_show {index}" for index in range(len(drafts)))])

    def _created(self, draft: _Draft, is_ours: bool) -> Result:
        values: dict[str, Field] = {attributes.SITE_USER: self._site.view(), **runs.so_far(draft.ad, None, 0)}
        name = f"slurm/{time.strftime('%Y%m%d')}/{draft.remote_id}"
        if is_ours:
            values[attributes.COPY] = json.dumps([name, str(self._site.target.site), draft.exit_file])
        else:
            draft.script = ""
        if draft.proxy_expiry:
            values["DelegatedProxyExpiration"] = draft.proxy_expiry
        return Result(values=values, remote_id=draft.remote_id, grid_job_id=f"{PREFIX} {draft.sandbox} {name}")

    def start(self, tasks: Collection[Task]) -> Results:
        began, drafts = time.monotonic(), {task.local.id: self._made.pop(task.local.id) for task in tasks}
        ours = {local_id: draft for local_id, draft in drafts.items() if draft.script}
        with self._site.cluster() as cluster:
            troubles = self._upload(cluster, ours) if self._site.login else {}
            ready = [draft.remote_id for local_id, draft in ours.items() if not troubles.get(local_id)]
            released, failure = cluster.release(ready)
            for local_id, draft in drafts.items():
                if trouble := troubles.get(local_id):
                    yield local_id, Result(trouble=trouble)
                elif draft.remote_id in released or local_id not in ours:
                    yield local_id, self._started(draft, time.monotonic() - began)
            if failure and len(released) < len(ready):
                raise CallError(failure)
            if unwanted := [each.remote_id for each in self._made.values() if each.script]:
                cluster.cancel(unwanted)

    def _upload(self, cluster: Cluster, drafts: dict[str, _Draft]) -> dict[str, str | None]:
        """The exit file also shows which copy a sandbox is for."""
        uploads = {local_id: sandboxes.Upload(each.job.folder, each.uploads) for local_id, each in drafts.items()}
        for local_id, draft in drafts.items():
            try:
                _proxy_expiry(draft.ad)
            except _BadProxyError as error:
                uploads[local_id].trouble = str(error)
        return sandboxes.upload(
            cluster.shell, uploads, "\n".join(f": >{quote(each.exit_file)}" for each in drafts.values())
        )

    def _started(self, draft: _Draft, seconds: float) -> Result:
        """It comes with its copy, which the next poll is early enough to look at."""
        copy = RemoteAd(draft.remote_id, Status.IDLE, draft.local.global_id, site_status="IDLE", user=self._site.view())
        return Result(copy, remote_id=draft.remote_id, site_status="IDLE", seconds=seconds)


def _refusal(ran: Ran) -> Result:
    """The controller answers, so even what will pass may be this job's alone, such as the limit of its account."""
    if commands.is_passing(ran):
        return Result(trouble=ran.complaint, blameless=True)
    return Result(unfit=f"Slurm refused the job: {ran.complaint}. Correct it, then release it.")


def _proxy_expiry(ad: Ad) -> int | None:
    """It is read before the file is sent, so that no renewal goes unnoticed. Slurm needs no valid one."""
    if (proxy := proxy_of(ad)) is None:
        return None
    try:
        return int(credentials.expiry_of_proxy(proxy.place))
    except ValueError as error:
        raise _BadProxyError(error) from None


def _unfit(error: UnfitError) -> Result:
    heading = error.heading or "The job can't go to Slurm"
    return Result(unfit=clipped(f"{heading}: {error}. Mend that, then release the job."))


def _check_files(wanted: job.Job, copied: list[str], with_executable: bool) -> None:
    """The node reads them, and would find out only after the job's wait in the queue."""
    for path in (wanted.folder, *[wanted.command] * with_executable, *copied):
        if not os.access(path, os.X_OK if path == wanted.folder else os.R_OK):
            problem = "the job's owner can't read it" if os.path.exists(path) else "No such file or directory"
            raise UnfitError(f"can't read {path}: {problem}", STAGE_IN_FAILED)
