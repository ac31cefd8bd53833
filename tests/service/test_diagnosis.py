"""What `diagnose` makes of a failure of this host."""

import pytest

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
