"""An upload that breaks off never starts a job."""

import errno
import io
from xml.etree.ElementTree import Element, SubElement, tostring

import pytest

from gridmanager.bindings.credentials import Credential
from gridmanager.drivers import parse_resource
from gridmanager.drivers.arc.adl import ADL
from gridmanager.drivers.arc.connection import Connection
from gridmanager.drivers.arc.rest import Rest, session_path
from gridmanager_sandbox import wait_for
from tests.harness.queues import PATIENCE

SCRIPT = b"#!/bin/sh\n" + b"# ballast\n" * 30_000 + b"echo whole\n"


class Breaking(io.FileIO):
    """A file on a disk that fails."""

    def __init__(self, path, readable):
        super().__init__(path)
        self.left = readable

    def read(self, size):
        if not self.left:
            raise OSError(errno.EIO, "Input/output error")
        data = super().read(min(size, self.left))
        self.left -= len(data)
        return data


@pytest.fixture(scope="module")
def site(module_box):
    return module_box.arc("arc", slots=4)


def submit(rest):
    description = Element("ActivityDescription", xmlns=ADL)
    application = SubElement(description, "Application")
    SubElement(SubElement(application, "Executable"), "Path").text = "script"
    SubElement(application, "Output").text = "out"
    staging = SubElement(description, "DataStaging")
    SubElement(SubElement(staging, "InputFile"), "Name").text = "script"
    SubElement(SubElement(staging, "OutputFile"), "Name").text = "out"
    return rest.submit([tostring(description)])[0].id


def test_a_job_waits_wherever_its_last_upload_broke_off(module_box, site, monkeypatch, tmp_path):
    monkeypatch.setenv("X509_CERT_DIR", str(site.ca_dir))
    owner, script = module_box.owners[0], tmp_path / "script"
    script.write_bytes(SCRIPT)
    token = module_box.token(module_box.workdir(owner) / "token", owner).read_text().strip()
    rest = Rest(Connection(parse_resource(site.resource).key, Credential(owner, token)))

    broken = {readable: submit(rest) for readable in (0, 1, 200_000)}
    for readable, copy in broken.items():
        with Breaking(script, readable) as source, pytest.raises(OSError, match="Input/output"):
            rest.connection.ask("PUT", session_path(copy, "script"), content=source)
    whole = submit(rest)
    with script.open("rb") as source:
        rest.connection.ask("PUT", session_path(whole, "script"), content=source)

    wait_for(lambda: site.jobs().get(whole) == "FINISHED", "the later job to end", PATIENCE)
    assert (site.session(whole) / "out").read_text() == "whole\n"
    assert [readable for readable, copy in broken.items() if not rest.awaits_input(copy)] == []
    assert {site.jobs()[copy] for copy in broken.values()} == {"PREPARING"}
