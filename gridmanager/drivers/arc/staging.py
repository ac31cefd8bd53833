"""Which files an ARC job takes and leaves. All of this runs as its owner."""

import os

from gridmanager.bindings.ads import Ad
from gridmanager.drivers import transfers
from gridmanager.drivers.transfers import File

STDOUT, STDERR = "_arc_stdout", "_arc_stderr"  # The stock gridmanager's names, so that either can fetch them.
GATE = ".gridmanager_start"  # An input for a job that has none, which would otherwise start at once.


def inputs(ad: Ad, spool: str | None) -> list[File]:
    """At least one of them is for us to send."""
    found = transfers.inputs(ad, spool)
    return [*found, File(GATE, os.devnull)] if all(each.is_url for each in found) else found


def outputs(ad: Ad) -> list[File]:
    return transfers.outputs(ad, {"Out": STDOUT, "Err": STDERR})
