"""What `diagnose` makes of a failure of this host."""

import pytest

from gridmanager.core.failures import Cause, Failure
from gridmanager.service.api.protocol import Exit, RefusalError
from gridmanager.service.diagnosis import diagnose
from gridmanager.settings.schema import Settings
from gridmanager.workers.children import Children


def test_a_site_is_not_blamed_when_no_child_can_be_started(monkeypatch):
    async def refuse(*_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Children, "start", refuse)
    with pytest.raises(RefusalError, match=r"could not try ce@localhost: could not start a child") as refused:
        diagnose(Settings(), "condor ce@localhost localhost:1", None, None, None)
    assert refused.value.status is Exit.UNKNOWN


def test_nor_when_our_child_crashes(monkeypatch):
    async def crash(*_):
        return Failure(Cause.CRASHED, "the child process was killed")

    monkeypatch.setattr(Children, "call", crash)
    with pytest.raises(RefusalError, match=r"could not try slurm: the child") as refused:
        diagnose(Settings(), "batch slurm", None, None, None)
    assert refused.value.status is Exit.UNKNOWN


def test_an_owner_with_no_account_is_a_slip_and_no_ticket():
    with pytest.raises(RefusalError, match=r"--owner 'nosuch': this host has no such account") as refused:
        diagnose(Settings(), "batch slurm", "nosuch", None, None)
    assert refused.value.status is Exit.USAGE
