"""What a job asks for, what it does, and what its user and its site do meanwhile, all drawn from a seed."""

import random
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.differential import commands
from benchmarks.differential.commands import LATIN_1, LONG

SCHEDDS = ("near", "far")
ARC_EVERY = 10  # Rounds. A busy A-REX costs nearly as much for a few jobs as for many, so its jobs go together.


class Run(NamedTuple):
    """`during` are done once the job is seen to run. If it runs on after them, it ends as `ending` says.

    A `quick` run ends as soon as it has begun, between two polls. `fires` is a `NAME = VALUE` that holds while this run
    lasts, unless the job has been held for a failure before, and that makes its policy act. It is no edit, since
    stock's policy never sees one: with `condor_qedit -forward`, 25.14's schedd and gridmanager go into an endless loop.
    """

    ending: str = "0"
    during: tuple[str, ...] = ()
    quick: bool = False
    fires: str = ""


@dataclass(frozen=True)
class Scenario:
    """An action is a word from `lives.ACTIONS`, or `NAME = VALUE` for condor_qedit.

    With `waiting`, the copy can't start until those actions are done. Each time that the job stays held, the user does
    the next of `holds`, and removes it when they run out. Runs beyond `runs` succeed.
    """

    name: str
    site: str = "near"
    lines: tuple[str, ...] = ()
    runs: tuple[Run, ...] = ()
    holds: tuple[tuple[str, ...], ...] = ()
    waiting: tuple[str, ...] = ()
    owner: int = 0
    spooled: bool = False

    def __str__(self) -> str:
        plan = {"waiting": self.waiting, "runs": self.runs, "holds": self.holds, "spooled": self.spooled}
        lines = "\n".join(line[:200] for line in self.lines)
        return f"{self.name} at {self.site}\n{lines}\n" + "\n".join(f"{k}: {v}" for k, v in plan.items() if v)


@dataclass(frozen=True)
class Policy:
    """`endings` are the exit codes that bring it into play, and `triggers` make it fire while the job runs."""

    lines: str = ""
    endings: tuple[str, ...] = ("0", "0", "1", "signal")
    triggers: tuple[str, ...] = ()
    alone: bool = field(default=False, kw_only=True)  # With a release, it would be a matter of timing.


FLAG = 'Flag = "mine"'
RETRIES = ("0", "1", "1", "42")
POLICIES = [
    *[Policy()] * 4,
    Policy(triggers=('Flag = "system hold"', 'Flag = "system removal"')),
    Policy(triggers=('Flag = "system hold"', "AllowedJobDuration = 0")),
    Policy('+Experiment = "atlas.prod"', alone=True),
    Policy("on_exit_hold = ExitCode =!= 0", (*RETRIES, "signal")),
    Policy(
        'on_exit_hold = ExitBySignal || ExitCode > 0\non_exit_hold_reason = strcat("It gave c:\\tmp", "x")', RETRIES
    ),
    Policy(f'on_exit_hold = ExitCode =!= 0\non_exit_hold_reason = "{LATIN_1} <&>"\non_exit_hold_subcode = 77', RETRIES),
    Policy("on_exit_hold = ExitCode =!= 0\nperiodic_release = NumJobStarts < 2 && HoldReasonCode == 3", RETRIES),
    Policy("on_exit_remove = ExitCode =?= 0", RETRIES),
    Policy("on_exit_remove = ExitCode =?= 0 || NumJobStarts >= 2", RETRIES),
    Policy('on_exit_remove = ExitCode =?= 0\nperiodic_remove = ExitCode =?= 42 && GridJobStatus != "RUNNING"', RETRIES),
    Policy("on_exit_remove = Absent\non_exit_hold = Absent\nperiodic_hold = error", RETRIES),
    Policy("max_retries = 1", RETRIES),
    Policy("max_retries = 2\nretry_until = 42", RETRIES),
    Policy("max_retries = 2\nsuccess_exit_code = 1", RETRIES),
    Policy('periodic_hold = Flag == "mine"', triggers=(FLAG,)),
    Policy(
        f'periodic_hold = Flag == "mine"\nperiodic_hold_reason = "{LONG[:400]}"\nperiodic_hold_subcode = 5',
        triggers=(FLAG,),
    ),
    Policy('periodic_hold = regexp("^m\\w+$", Flag) // Why not?\nperiodic_remove = Flag == "mine"', triggers=(FLAG,)),
    Policy(
        'periodic_hold = Flag == "mine" && NumJobStarts == 1 && JobStatus == 2\nperiodic_release = HoldReasonCode == 3',
        triggers=(FLAG,),
    ),
    Policy('periodic_remove = Flag == "mine" && RemoteWallClockTime >= 0', triggers=(FLAG, 'Flag = "system hold"')),
    Policy('+Nonessential = true\nperiodic_hold = Flag == "mine"\non_exit_hold = ExitCode =?= 1', triggers=(FLAG,)),
]
CLASHES = {  # A job that has the second doesn't get the first.
    "preserve_relative_paths = true": "input = below/plain.in",  # The site can't find the file that it has spooled.
    "concurrency_limits_expr = undefined": "concurrency_limits = disk:2",  # condor_submit refuses the pair.
}
EDITED = 'Arguments = "as edited"'
BY_THE_USER = ("hold", "hold", "remove", "force_remove", "vacate", EDITED, 'Note = "edited"')
BY_A_SCHEDD = ("site_hold", "site_vacate", "site_remove")


def of_seed(seed: int, number: int) -> Scenario:
    name = f"{seed}.{number}"
    chance = random.Random(name)
    site = "arc" if seed % ARC_EVERY == 0 else chance.choices(SCHEDDS, (5, 1))[0]
    at_arc, policy = site == "arc", chance.choice(POLICIES)
    groups = [*commands.ANYWHERE, *(commands.AT_ARC if at_arc else commands.AT_A_SCHEDD)]
    options = [chance.choice(group) for group in groups if chance.random() < 0.2]
    options = [each for each in options if CLASHES.get(each) not in options]
    if at_arc and any(re.match(r"transfer_input_files .*\bplain\.in", each) for each in options):
        options = [each for each in options if each != "input = below/plain.in"]  # A-REX refuses one name twice.
    if "success_exit_code" in policy.lines:  # Stock asks a failed run for no output, so it misses none.
        options = [each for each in options if each != commands.RUNS_ELSEWHERE]
    lines = (chance.choice(commands.CREDENTIALS), *options, policy.lines)
    actions = [*BY_THE_USER, *(("site_remove",) if at_arc else BY_A_SCHEDD), "restart"]

    def run() -> Run:
        if chance.random() < 0.25:
            return Run(chance.choice(policy.endings), quick=True)
        return Run(chance.choice(policy.endings), tuple(chance.choices(actions, k=chance.choice((0, 1, 1, 2)))))

    def while_held() -> tuple[str, ...]:
        elsewhere = [f"move_{other}" for other in SCHEDDS if other != site and not at_arc]
        edits = chance.choice([(), (), (EDITED,), *((each,) for each in elsewhere)])
        return chance.choices([(*edits, "release"), ("remove",)], (5, 1))[0]

    runs = [run() for _ in range(chance.choice((1, 1, 2, 3)))]
    if policy.triggers:
        runs[chance.choice((0, 0, -1))] = Run(fires=chance.choice(policy.triggers))
    if "max_retries" in policy.lines:  # Stock counts no attempts, and after a restart it gives no chance to help.
        runs = [each._replace(during=tuple(action for action in each.during if action != "restart")) for each in runs]
    # A spooled job's credential would go with it, and then no manager can reach its copy.
    is_forced_out = any("force_remove" in each.during for each in runs)
    waits = not at_arc and chance.random() < 0.15
    return Scenario(
        name,
        site,
        lines,
        tuple(runs),
        () if policy.alone else tuple(while_held() for _ in range(2)),
        (chance.choice(("hold", "remove", "site_hold", "site_remove")),) if waits else (),
        owner=chance.randrange(2),
        spooled=chance.random() < 0.05 and not is_forced_out and not any(map(_rules_out_spooling, options)),
    )


def _rules_out_spooling(option: str) -> bool:
    return bool(commands.names_in([option]) & {"hold", "max_materialize", "max_idle", "leave_in_queue", "dagman_log"})


def generated_commands() -> set[str]:
    groups = (*commands.ANYWHERE, *commands.AT_A_SCHEDD, *commands.AT_ARC, commands.CREDENTIALS)
    return commands.names_in(
        [commands.COMMON, *(each for group in groups for each in group), *(p.lines for p in POLICIES)]
    )
