"""`report` from stored totals to what is printed, with no daemon."""

import csv
import io
import random
import sys

import msgspec
import pytest

from gridmanager.cli import report_table, spreadsheet
from gridmanager.cli.report_command import as_object, assemble
from gridmanager.core.outcomes import Evidence, Outcome
from gridmanager.core.totals import Totals
from gridmanager.report.periods import HOUR, Period, Row, Summary, worst_first

NOW = 500_000 * HOUR


def site(name, verdict=None, **totals):
    return Row(f"condor {name} cm", Totals(**totals), key=name.lower(), site=name, verdict=verdict)


def ended(good, bad):
    return {"submitted": good + bad, "succeeded": good, "failed": bad, "judged": good + bad, "blamed": bad}


def answer(*periods, instance=None, **coverage):
    summaries = [
        Summary(NOW - (back + 1) * 86400, NOW - back * 86400, rows, **coverage) for back, rows in enumerate(periods)
    ]
    labels = {"instance": instance, "local_schedd": f"{instance}@ap"} if instance else {}
    return labels | msgspec.json.decode(msgspec.json.encode({"periods": summaries}))


def objects(answers, merge=True):
    found = assemble(answers, "site", merge)
    return [as_object(found, line, "instance" in answers[0]) for line in found.lines]


@pytest.fixture
def narrow(monkeypatch):
    """Lays a table out for a terminal of 80 columns."""

    def table(*answers):
        with monkeypatch.context() as patch:
            patch.setattr(sys.stdout, "isatty", lambda: True)
            patch.setenv("COLUMNS", "80")
            lines = report_table.table(assemble(list(answers), "site", True))
        print("\n".join(lines))
        assert max(map(len, lines)) <= 80
        return lines

    return table


@pytest.mark.parametrize(
    ("since", "until", "hours"),
    [(14, 15, (14, 15)), (14.5, 14.6, (14, 15)), (13.9, 15.1, (13, 16)), (14, 14, (14, 15))],
)
def test_a_period_is_the_whole_hours_that_it_touches(since, until, hours):
    period = Period.touching(since * HOUR, until * HOUR)
    assert period == hours
    assert (period.before().end, period.before().end - period.before().first) == (hours[0], hours[1] - hours[0])


def test_the_worst_come_first():
    rows = [
        site("stalled", "stalled", submitted=24, up_seconds=86400, watched_seconds=86400),
        site("exits-0", "black_hole", **ended(500, 0)),
        site("fails-all", "failing", **ended(0, 900)),
        site("down-all-day", watched_seconds=86400),
        site("one-of-one", **ended(0, 1)),
        site("flaky", "flaky", **ended(53, 47)),
        site("none-started-yet", submitted=24),
        site("usual", **ended(97, 3)),
        site("down-for-a-moment", watched_seconds=5),
        site("fine", **ended(100, 0)),
    ]
    assert sorted(random.Random(1).sample(rows, len(rows)), key=worst_first) == rows


def test_instances_add_up_to_what_one_would_have_counted():
    chance, whole, parts = random.Random(1), Totals(), [Totals(), Totals()]
    for _ in range(300):
        part, bad = chance.random() < 0.2, chance.random() < 0.3
        wait = chance.uniform(1000, 2000) if part else chance.uniform(10, 20)
        ending = ("failed", Evidence.FAILED, "exit code 1") if bad else ("succeeded", Evidence.SUCCEEDED, None)
        for totals in (whole, parts[part]):
            totals.count(Outcome(NOW, *ending, started=True, wait=wait, core_seconds=60), NOW - wait - 30)
    rows = [site(name, **msgspec.structs.asdict(totals)) for name, totals in zip(("ce", "CE"), parts, strict=True)]
    answers = [answer([rows[0]], instance="a"), answer([rows[1]], instance="b")]
    (alone,) = objects([answer([site("ce", **msgspec.structs.asdict(whole))])])
    assert objects(answers) == [alone | {"instance": "a b", "local_schedd": "a@ap b@ap"}]
    assert alone["total_wait_median_seconds"] == pytest.approx(alone["wait_median_seconds"] + 30, rel=0.1)
    assert sorted(row["instance"] for row in objects(answers, merge=False)) == ["a", "b"]


def test_a_site_of_either_period_is_compared():
    rows = objects([answer([site("new", **ended(1, 3))], [site("gone", **ended(5, 0))])])
    assert [(row["site"], row["submitted"], row["previous"]["submitted"]) for row in rows] == [
        ("new", 4, 0),
        ("gone", 0, 5),
    ]


def test_a_period_from_before_the_records_has_no_figures():
    found = answer([site("new", **ended(1, 3))], [])
    found["periods"][1]["recorded_since"] = found["periods"][1]["until"]
    assert [row["previous"]["submitted"] for row in objects([found])] == [None]


@pytest.mark.parametrize("length", [5, 20, 28, 35, 70])
@pytest.mark.parametrize("periods", [1, 2])
def test_names_are_whole_at_80_columns(narrow, length, periods):
    year = {**ended(12_345_678, 2_345_678), "core_seconds": 1e12, "waits": {90: 1}, "total_waits": {130: 1}}
    rows = [site(f"{letter}{'x' * length}", **year, up_seconds=970, watched_seconds=1000) for letter in "ab"]
    for row in rows:
        row.judged, row.blamed = [2] * 12, [1] * 12
    lines = narrow(answer(*[rows] * periods))
    assert all(any(line.split()[:1] == [row.site] for line in lines) for row in rows)
    assert sum("97%" in line for line in lines) >= 2


def test_the_heading_says_what_is_covered(narrow):
    def heading(**coverage):
        lines = narrow(answer([site("ce", **ended(1, 0))], **coverage))
        return " ".join(lines[: lines.index("")])

    assert heading().endswith("worst first.")
    assert "The records are complete only from" in heading(recorded_since=NOW - 60, watched_since=NOW - 60)
    assert "condor_history" not in heading(recorded_since=NOW - 60, watched_since=NOW - 60)
    assert "the figures are from condor_history" in heading(watched_since=NOW - 60)
    assert "still being read" in heading(incomplete=True)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("ce.example.org", "ce.example.org"),
        ('say "a, b"', 'say "a, b"'),
        ("=1+1", "'=1+1"),
        ("+1", "'+1"),
        ("-1", "'-1"),
        ("@SUM(A1)", "'@SUM(A1)"),
        (" =1", "' =1"),
        ("\t=1", "\\t=1"),
        ("a\r\n=1", "a\\r\\n=1"),
        ("a;=1", "a;'=1"),
        ("\uff1d1", "'\uff1d1"),
    ],
)
def test_no_cell_is_a_formula(capsys, text, shown):
    row = {"group": text, "share": 0.5, "wait": None, "trend": [None, 1.0], "previous": {"reasons": []}}
    spreadsheet.show(row, [row])
    assert list(csv.reader(io.StringIO(capsys.readouterr().out))) == [
        ["group", "share", "wait", "trend", "previous_reasons"],
        [shown, "0.5", "", "[null,1.0]", ""],
    ]
