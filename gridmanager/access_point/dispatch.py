"""In a child: answers each request to the local schedd."""

from gridmanager.access_point import accounts, policy, queue_writer, reader, requests, streams, takeover
from gridmanager.access_point.eventlog import EventLog
from gridmanager.access_point.mail import mailer
from gridmanager.access_point.recent_ads import RecentAds
from gridmanager.bindings.queue import Queue


def answer(request: requests.LocalRequest, queue: Queue, log: EventLog | None, recent: RecentAds) -> object:
    """Only `LogEvents` needs the `log`, and only `Write` the `recent` ads."""
    match request:
        case requests.Describe():
            return reader.describe(request)
        case requests.FindConflicts():
            return takeover.find_conflicts(request)
        case requests.Survey():
            return takeover.survey(request.name)
        case requests.FindLocalName():
            return takeover.local_name(request.name)
        case requests.ReadLocal():
            return reader.read(queue, request)
        case requests.ListOwners():
            return reader.list_owners(queue)
        case requests.CountJobs():
            return reader.count_jobs(queue, request.constraints)
        case requests.CountCopies():
            return reader.count_copies(queue, request.constraint)
        case requests.ReadJobs():
            return reader.read_jobs(queue, request.selectors, request.constraint, request.set_aside)
        case requests.Write():
            recent.follow(queue.address, request.journal)
            return queue_writer.Round(queue, request, recent).write()
        case requests.LogEvents():
            assert log is not None
            return log.write_all(request.entries, request.reach)
        case requests.SendMail():
            return mailer.send(request)
        case requests.ReadPolicy():
            return reader.read_policy(queue)
        case requests.ApplyPolicy():
            return policy.rulings(queue, request)
        case requests.ReadJobsAt():
            return reader.read_jobs_at(queue, request.name, request.constraint)
        case requests.ReadAccounts():
            return accounts.read(queue, request)
        case requests.FindStreams():
            return streams.find(queue, request)
        case requests.LocalEndings():
            return reader.endings(queue, request.selectors)
        case requests.Advertise():
            return reader.advertise(request.ads)
