"""`tail`: the end of a job's stderr or stdout, from its site while it is there, and else from this host."""

from gridmanager.access_point.requests import FindStreams, JobStreams
from gridmanager.core.failures import Cause, Failure
from gridmanager.core.ids import MalformedError, parse_selector
from gridmanager.core.jobs import ENDED
from gridmanager.drivers.interface import Stream, Task
from gridmanager.drivers.requests import ReadEnd, Tail
from gridmanager.service.api import protocol
from gridmanager.service.api.commands import Caller
from gridmanager.service.api.protocol import Exit, RefusalError
from gridmanager.service.api.queries import Queries
from gridmanager.service.api.views import Json
from gridmanager.service.runtime import Runtime
from gridmanager.service.state.fleet import NOWHERE, TrackedJob
from gridmanager.workers.limiter import Limiter

MOST_BYTES = 65_536
TIMEOUT = 45.0  # Seconds, for one call.


class Tails:
    def __init__(self, runtime: Runtime, queries: Queries) -> None:
        self._settings, self._calls, self._queries = runtime.settings, runtime.calls, queries
        self._limiter = Limiter(working=2, most=8, patience=1)

    async def tail(self, request: protocol.Tail, caller: Caller) -> Json:
        name = _one_job(request.job)
        tracked = next(iter((await self._queries.select([name]))[name]), None)
        streams = await self._find(name)
        local = streams.local
        if local.account != caller.name and not caller.privileged:
            whose = f"job {name} belongs to {local.account}"
            raise RefusalError(Exit.BAD_NEWS, f"{whose}, and only its owner and operators may read its output")
        stream: Stream = "Out" if request.stdout else "Err"
        path, what, line = (
            (streams.stdout, "stdout", "output") if request.stdout else (streams.stderr, "stderr", "error")
        )
        if path is None:
            raise RefusalError(Exit.BAD_NEWS, f"job {name} keeps no {what}: its submit file names no file as `{line}`")
        about = {"job": name, "stream": what}
        if tracked and tracked.remote_id and tracked.resource.site.name is not NOWHERE and local.status not in ENDED:
            return {**about, "source": "site", "text": await self._from_site(tracked, streams.ad, stream, what)}
        read = ReadEnd(local.account, path, MOST_BYTES)
        text = await self._calls.children.call(read, local.account, self._limiter, TIMEOUT)
        if local.status not in ENDED and (isinstance(text, Failure) or not text):
            raise RefusalError(Exit.BAD_NEWS, f"job {name} is at no site now, and no earlier run has left any {what}")
        if isinstance(text, Failure):
            raise _refusal(f"the {what} of job {name} can't be shown", text)
        return {**about, "source": "file" if local.status in ENDED else "earlier_run", "text": text}

    async def _find(self, name: str) -> JobStreams:
        request = FindStreams([name], self._settings().our_jobs(), or_history=True)
        found = await self._calls.ask_locally(request, self._calls.limiters.requests)
        if isinstance(found, Failure):
            raise RefusalError(Exit.UNKNOWN, f"the local schedd can't say where the job's files are: {found.reason}")
        if not found:
            raise await self._queries.absence(name)
        return found[0]

    async def _from_site(self, job: TrackedJob, ad: str, stream: Stream, what: str) -> str:
        resource = job.resource
        lead = f"the {what} of job {job.local.id} can't be read at {resource.site.name.schedd}"
        if not resource.site.answering:
            raise RefusalError(Exit.UNKNOWN, f"{lead}: {resource.reason or 'the site has not answered yet'}")
        request = Tail(resource.target, Task(job.local, job.remote_id or "", ad), stream, MOST_BYTES)
        text = await self._calls.children.call(request, resource.identity.owner, self._limiter, TIMEOUT)
        if isinstance(text, Failure):
            raise _refusal(lead, text)
        return text


def _one_job(text: str) -> str:
    try:
        name = parse_selector(text)
    except MalformedError as error:
        raise RefusalError(Exit.USAGE, str(error)) from None
    if "." not in name:
        raise RefusalError(Exit.USAGE, f"{name} is a cluster: name one job, such as {name}.0")
    return name


def _refusal(lead: str, failure: Failure) -> RefusalError:
    is_answer = failure.cause in (Cause.REJECTED, Cause.DENIED)
    return RefusalError(Exit.BAD_NEWS if is_answer else Exit.UNKNOWN, f"{lead}: {failure.reason}")
