"""Where jobs' stdout and stderr are, by their ads in the local queue or in its history."""

from functools import partial

from gridmanager.access_point import users
from gridmanager.access_point.job_ads import local_job
from gridmanager.access_point.requests import FindStreams, JobStreams
from gridmanager.access_point.screening import Screen, are_short
from gridmanager.bindings import attributes
from gridmanager.bindings.ads import Ad, print_ad
from gridmanager.bindings.expressions import among
from gridmanager.bindings.queue import Queue
from gridmanager.drivers.streams import path_of

_OF_STREAMS = "Out TransferOut TransferErr TransferOutputRemaps remote_Out remote_Err remote_Iwd RemoteIwd"
_NAMES = (*attributes.LOCAL, *_OF_STREAMS.split())


def find(queue: Queue, request: FindStreams) -> list[JobStreams]:
    screen, where = Screen(queue), f"{are_short(_NAMES)} && ({request.constraint})"
    ads = list(screen.select(request.jobs, _NAMES, where))
    if request.or_history and not ads:
        ads = queue.history(f"{among(request.jobs)} && {where}", _NAMES, len(request.jobs))
    found = [each for ad in ads if (each := screen.evaluate(ad, partial(_streams, ad)))]
    users.set_accounts(queue, [each.local for each in found], {})
    return found


def _streams(ad: Ad, printed: str) -> JobStreams:
    return JobStreams(local_job(ad, printed), path_of(ad, "Out"), path_of(ad, "Err"), print_ad(ad))
