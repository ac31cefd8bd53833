"""A job's bytes on their way from a child to the service and back."""

import json
import os

import classad2
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gridmanager.access_point import policy
from gridmanager.access_point.job_ads import local_job
from gridmanager.access_point.requests import JobPlan, QueueRead, Write
from gridmanager.bindings.ads import remote_ad
from gridmanager.core import stray_bytes
from gridmanager.core.events import Event
from gridmanager.core.plans import holding
from gridmanager.core.plans.facts import Hold, Ruling
from gridmanager.core.text import printable
from gridmanager.report.log import as_json
from gridmanager.workers.protocol import HEADER, Call, Frame, framed

PIECES = (b"a", b"/", b"\xe9", b"\x80", b"\xc3", b"\xa9", b"\xf4\x8f", b"\xbb", "\U0010fee9".encode(), "€".encode())
TEXT = st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map(b"".join)


def in_the_service(reply):
    return msgspec.msgpack.decode(framed(Frame.REPLY, reply)[HEADER.size :], type=type(reply))


def in_a_child(request):
    data = framed(Frame.CALL, Call(None, None, False, 1, False, request))[HEADER.size :]
    return stray_bytes.unpack(data, msgspec.msgpack.Decoder(Call).decode).request


def job_with(token):
    escapes = "".join(f"\\{byte:03o}" for byte in token)
    return local_job(classad2.ClassAd(f'[ClusterId = 1; ProcId = 0; ScitokensFile = "/{escapes}"]'))


@given(TEXT)
def test_any_bytes_come_back_as_they_were(data):
    [local] = in_the_service(QueueRead.of(0, [job_with(data)], None)).decoded()
    assert json.loads(msgspec.json.encode(local.token)) == local.token
    assert os.fsencode(in_a_child(Write([JobPlan(local, [])])).plans[0].local.token) == b"/" + data


def test_people_are_shown_an_escape():
    token = in_the_service(job_with(b"caf\xe9 \xc3\xa9")).token
    in_the_log = as_json(Event("job_seen", "", {"credential": token}, 0))["credential"]
    in_an_answer = json.loads(stray_bytes.shown_in_json(msgspec.json.encode(token)))
    assert printable(token) == in_the_log == in_an_answer == "/caf\\xe9 é"


@pytest.mark.parametrize(
    ("attributes", "settings"),
    [
        (r'PeriodicHold = true; PeriodicHoldReason = "caf\351"', {}),
        ("", {"SYSTEM_PERIODIC_HOLD": "true", "SYSTEM_PERIODIC_HOLD_REASON": '"caf\udce9"'}),
        (r'A = "caf\351"', {"SYSTEM_PERIODIC_HOLD": 'A == "caf\udce9"', "SYSTEM_PERIODIC_HOLD_REASON": "A"}),
    ],
    ids=["the job's reason", "the system's reason", "the system's rule"],
)
def test_a_hold_reason_keeps_its_bytes(attributes, settings):
    ruling = policy.periodic(classad2.ClassAd(f"[JobStatus = 1; {attributes}]"), policy.system_policy(settings), 0)
    local = job_with(b"t")
    changes = holding.held(local, in_the_service(ruling).why).changes
    written = {
        getattr(each, "name", None): each for each in in_a_child(Write([JobPlan(local, changes)])).plans[0].changes
    }
    assert os.fsencode(written["HoldReason"].value) == b"caf\xe9"


def test_a_sites_bytes_are_escaped_so_that_it_cannot_stop_the_reader_of_a_log():
    ad = remote_ad(classad2.ClassAd(r'[JobStatus = 5; HoldReason = "caf\351"]'))
    assert in_the_service(Ruling("hold", Hold(ad.hold_reason), 0)).why.reason == "caf\\xe9"
