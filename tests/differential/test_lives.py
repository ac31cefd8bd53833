"""Whole lives go through stock and through us: some that once ended differently, and some that are generated."""

import random

import pytest

from benchmarks.differential.rounds import describe, play
from benchmarks.differential.scenarios import EDITED, FLAG, Run, Scenario, of_seed
from benchmarks.differential.settings import SYSTEM_REMOVALS, configuration

TOKEN = "scitokens_file = $(credentials)/token"
HELD = (Run(during=("hold",)),)


def row(name, lines="", site="near", **plan):
    return Scenario(name.replace(" ", "-"), site, (TOKEN, lines), **plan)


# Each with where it ran, its final status, and the events that ended its runs.
ROWS = {
    row("a system rule with backslashes spares it", runs=(Run(during=('Note = "x"',)),)): (["near"], "4", [5]),
    row(
        "a release that counts starts",
        "on_exit_hold = ExitCode =!= 0\nperiodic_release = NumJobStarts < 2",
        runs=(Run("1"),) * 5,
    ): (["near"] * 2, "3", [12, 12, 9]),
    row(
        "a removal that ends the retries",
        "on_exit_remove = ExitCode =?= 0\nperiodic_remove = ExitCode =?= 42",
        "arc",
        runs=(Run("42", quick=True),) * 5,
    ): (["arc"], "4", [5]),
    row("it runs between two polls", '+Experiment = "atlas.prod"', "arc", runs=(Run(quick=True),)): (["arc"], "4", [5]),
    row("edited to another site", runs=HELD, holds=(("move_far", "release"),)): (["near", "far"], "4", [12, 5]),
    row("edited at ARC", site="arc", runs=HELD, holds=((EDITED, "release"),)): (["arc"] * 2, "4", [12, 5]),
    row("edited and not essential", "+Nonessential = true", runs=HELD, holds=((EDITED, "release"),)): (
        ["near"] * 2,
        "4",
        [12, 5],
    ),
    row("held between two polls", "transfer_output_files = absent", runs=(Run(quick=True),)): (["near"], "3", [12, 9]),
    row("forced out", runs=(Run(during=("force_remove",)),)): (["near"], "3", [9]),
    row("lost and not essential", "+Nonessential = true", waiting=("site_remove",)): ([], "3", [9]),
    row("held, then removed", runs=HELD): (["near"], "3", [12, 9]),
    row("mail", "notification = complete"): (["near"], "4", [5]),
    row("not essential", '+Nonessential = true\nperiodic_hold = Flag == "mine"', runs=(Run(fires=FLAG),)): (
        ["near"],
        "3",
        [9],
    ),
}
GENERATED = [of_seed(seed, number) for seed in (2, 3, 10) for number in range(3)]


@pytest.fixture(scope="module")
def outcome(module_box):
    return play(module_box, configuration(random.Random(2), SYSTEM_REMOVALS[1]), [*ROWS, *GENERATED])


def comparison_of(outcome, scenario):
    return next(each for each in outcome.comparisons if each.scenario is scenario)


@pytest.mark.parametrize("scenario", [*ROWS, *GENERATED], ids=lambda each: each.name)
def test_only_listed_differences(outcome, scenario):
    comparison = comparison_of(outcome, scenario)
    assert not comparison.unlisted, describe(comparison)


@pytest.mark.parametrize("scenario", ROWS, ids=lambda each: each.name)
def test_the_right_result(outcome, scenario):
    ours = comparison_of(outcome, scenario).ours
    ends = [int(event[:3]) for event in ours.logs["events.log"] if event[:3] in ("005", "009", "012")]
    assert ([run.split()[0] for run in ours.runs], ours.attributes["jobstatus"], ends) == ROWS[scenario]
    assert not ours.notes
    assert len(ours.mail) == (scenario.name == "mail")
    assert ("<as><edited>" in "".join(ours.runs[-1:])) == (
        scenario.name in ("edited-at-ARC", "edited-and-not-essential")
    )


def test_nothing_is_left_at_a_site(outcome):
    assert outcome.troubles == []
