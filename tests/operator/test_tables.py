"""Tables are laid out by the room that text takes on a screen."""

import time

import pytest
from rich.cells import cell_len

from gridmanager.cli.status_table import _since, resource_table
from gridmanager.cli.tables import Column, table
from gridmanager.core.conditions import PHASES
from gridmanager.core.text import iso


def test_wide_characters_keep_the_columns_in_line():
    lines = table([Column("OWNER"), Column("N", number=True)], [(["計算機", 1], None), (["ann", 22], None)])
    assert lines == ["OWNER    N", "計算機   1", "ann     22"]


@pytest.mark.parametrize("name", ["htcondor-ce-17.example.org", "計算機" * 5])
@pytest.mark.parametrize("width", [8, 9, 12])
def test_a_shortened_name_keeps_both_ends(name, width):
    shown = Column("SCHEDD").fit(name, width)
    assert (cell_len(shown), shown[0], shown[-1], "~" in shown) == (width, name[0], name[-1], True)


def test_a_long_name_gets_a_line_of_its_own_unless_there_are_many(monkeypatch):
    monkeypatch.setattr("gridmanager.cli.tables.width", lambda: 40)
    columns, name = [Column("SITE", whole=True), Column("JOBS", number=True)], "ce." + "x" * 30 + ".org"
    assert [line.split() for line in table(columns, [([name, 7], None)])] == [["SITE", "JOBS"], [name], ["7"]]
    assert [len(line) for line in table(columns, [([name, 7], None)] * 21)] == [40] * 22


def down(resource, jobs, days):
    counts = dict.fromkeys(("idle", "running", "held", "failed", "missing", "orphans", *PHASES), 0)
    absent = dict.fromkeys(("pool", "credential", "drain", "drained", "verdict", "oldest_idle_seconds"))
    names = {"resource": resource, "schedd": "ce:443", "owner": "ann"}
    trouble = {"state": "down", "reason": "connection refused", "since": iso(time.time() - days * 86400 - 60)}
    return {**counts, **absent, **names, **trouble, "jobs": jobs, "groups": []}


def test_an_outage_takes_no_age_from_a_resource_without_jobs():
    assert "refused (for 2d)" in " ".join(resource_table([down("arc ce", 1, days=2), down("arc ce", 0, days=9)]))


def test_two_services_of_one_host_are_told_apart():
    assert "arc ce/arx" in " ".join(resource_table([down("arc ce", 1, days=2), down("arc ce/arx", 1, days=2)]))


@pytest.mark.parametrize(("age", "said"), [(5, ""), (59, ""), (60, "(1m)"), (119, "(1m)")])
def test_an_age_is_not_rounded_up_by_the_turn_of_a_minute(monkeypatch, age, said):
    began = 1_800_000_058
    monkeypatch.setattr(time, "time", lambda: began + age)
    assert _since(iso(began)).partition(":")[2][3:] == said
