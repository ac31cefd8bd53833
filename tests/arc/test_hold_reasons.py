"""Frameworks tell a job that lacks a credential from one whose site refuses it by how the hold reason begins."""

from types import SimpleNamespace

import pytest

from gridmanager.core.credentials import Inspection
from gridmanager.core.lifecycle import Circumstances
from gridmanager.drivers import GRID_TYPES
from gridmanager.service.manage.planner import _hold_reason


@pytest.mark.parametrize(
    ("kind", "proxy", "problem", "heading"),
    [
        pytest.param("arc", None, None, "ARC job has no credentials: ", id="it names none"),
        pytest.param("arc", "/proxy", "it is not there", "ARC job has no credentials: ", id="its proxy is gone"),
        pytest.param("arc", "/proxy", None, "Error connecting to ARC CE ce: ", id="the site refuses it"),
        pytest.param("condor", "/proxy", "it is not there", "Error connecting to schedd ce: ", id="at a schedd"),
    ],
)
def test_the_reason_for_a_credential_that_is_no_good(kind, proxy, problem, heading):
    site = SimpleNamespace(kind=GRID_TYPES[kind], name=SimpleNamespace(schedd="ce"))
    resource = SimpleNamespace(site=site, since=0, reason="why", inspection=Inspection(problem))
    job = SimpleNamespace(invalid=None, resource=resource, local=SimpleNamespace(token=None, proxy=proxy))
    assert _hold_reason(job, Circumstances(3600, refused_for_long=True)).startswith(heading)
