"""The access point's configuration in a round, and the settings of the gridmanager that no round varies."""

import random
import re
from dataclasses import dataclass, field

from benchmarks.differential.commands import LATIN_1, LONG, names_in, not_excused
from gridmanager_sandbox.install import Installation

# Each fires only for a job that has the `Flag` of that name, so one round can have them all.
SYSTEM_HOLDS = [
    'Flag =?= "system hold"',
    r'regexp("^\w+\sho\w+$", Flag) && regexp("^system", Flag)',
    'Flag == "system hold" && JobStatus == 2 // Asked for by the site.',
    f'Flag == "system hold" /* not {LATIN_1} */ && size("{LATIN_1}") == 4',
    'ifThenElse(Flag =?= "system hold", 2.5, 0.5)',
]
SYSTEM_REMOVALS = [
    'Flag =?= "system removal"',
    r'!regexp("^\w+\.\w+$", Experiment) || Flag =?= "system removal"',
    r'stringListMember(Flag, "a\b;system removal", ";")',
]
REASONS = [None, '"Too much"', r'strcat("A\tjob of ", Experiment)', f'"{LATIN_1}"', f'"{LONG[:400]}"', "17"]
RESTARTED = 'Experiment =?= "atlas.prod" && NumJobStarts >= 1 && JobStatus == 1'
# A round has at most one entry of each group.
OTHERS = [
    ["DEFAULT_USERLOG_FORMAT_OPTIONS = LEGACY", "DEFAULT_USERLOG_FORMAT_OPTIONS = ISO_DATE UTC SUB_SECOND"],
    ["ENABLE_USERLOG_LOCKING = true", "ENABLE_USERLOG_FSYNC = false", "CREATE_LOCKS_ON_LOCAL_DISK = false"],
    ["EVENT_LOG = $(LOG)/EventLog\nEVENT_LOG_MAX_SIZE = 0", "EVENT_LOG = $(LOG)/EventLog\nEVENT_LOG_USE_XML = true"],
    ["CHIRP_DELAYED_UPDATE_PREFIX = Chirp*, Pilot*"],
    ["CONDORC_ATTRS_TO_COPY = ExitCode ExitSignal ExitBySignal NumJobStarts ShadowBday JobCurrentStartDate"],
    ["DELEGATE_JOB_GSI_CREDENTIALS = false", "DELEGATE_JOB_GSI_CREDENTIALS_LIFETIME = 0"],
    ["EMAIL_DOMAIN = example.org", "JOB_DEFAULT_NOTIFICATION = error"],
    ["SUBMIT_INSERT_DEFAULT_POLICY_EXPRS = true", "JOB_DEFAULT_REQUESTMEMORY = 77"],
    ['SUBMIT_ATTRS = $(SUBMIT_ATTRS) Campus\nCampus = "north\\west"'],
    ["GRIDMANAGER_MAX_SUBMITTED_JOBS_PER_RESOURCE = 50", "GRIDMANAGER_JOB_PROBE_RATE = 50"],
    [
        "GRIDMANAGER_GAHP_CALL_TIMEOUT = 600\nGRIDMANAGER_GAHP_CALL_TIMEOUT_CONDOR = 900",
        "GRIDMANAGER_CONNECT_FAILURE_RETRY_COUNT = 5",
    ],
    ["GRIDMANAGER_MINIMUM_PROXY_TIME = 600", "GRIDMANAGER_CHECKPROXY_INTERVAL = 30"],
    ["GRIDMANAGER_EMPTY_RESOURCE_DELAY = 600", "GRIDMANAGER_PROXY_REFRESH_INTERVAL = 60"],
    ["SYSTEM_PERIODIC_VACATE = false", "SYSTEM_ON_EXIT_HOLD = true", "SYSTEM_PERIODIC_HOLD_broken = 1 +"],
]
# Every round has these, so that it is quick.
TIMERS = {
    "PERIODIC_EXPR_INTERVAL": 4,
    "MAX_PERIODIC_EXPR_INTERVAL": 4,
    "GRIDMANAGER_RESOURCE_PROBE_INTERVAL": 3,
    "GRIDMANAGER_CONNECT_FAILURE_RETRY_INTERVAL": 1,
}
NOT_GENERATED = {
    "*_GAHP GRIDMANAGER_GAHP_RESPONSE_TIMEOUT GRIDMANAGER_MAX_PENDING_REQUESTS": "They are about GAHP servers.",
    "GRIDMANAGER_SELECTION_EXPR": "It divides jobs among processes, and changes no job's result.",
    "*_DEBUG* GRIDMANAGER_COLLECTOR_UPDATE_INTERVAL": "They change nothing that a job sees.",
    "GRIDMANAGER_JOB_PROBE_INTERVAL *_JOB_POLL_INTERVAL GRIDMANAGER_CONTACT_SCHEDD_DELAY PERIODIC_EXPR_TIMESLICE": (
        "Other values than the sandbox's only make a round slow."
    ),
    "GAHP_SSL_*": "With other values no job reaches the sandbox's sites. They have their own tests.",
    "GAHP_TEMP": "It is a variable of the environment.",
}
_SETTING = rb"(?<=\0)((?:GRIDMANAGER|GAHP|CONDORC|CHIRP|PERIODIC)_[A-Z_]+|[A-Z_]+_(?:GAHP|INTERVAL))(?=\0)"


@dataclass(frozen=True)
class Configuration:
    """The system holds or removes a job by the expressions in `stops`, and releases it by `release`."""

    lines: list[str] = field(default_factory=list)
    stops: list[str] = field(default_factory=list)
    release: str = "false"

    def __str__(self) -> str:
        return "\n".join(self.lines)


def configuration(chance: random.Random, removal: str | None = None) -> Configuration:
    hold, removal = chance.choice(SYSTEM_HOLDS), removal or chance.choice(SYSTEM_REMOVALS)
    name = chance.choice(["SYSTEM_PERIODIC_HOLD", "SYSTEM_PERIODIC_HOLD_flag"])
    release = "HoldReasonCode =?= 3 && HoldReasonSubCode =?= 77 && NumJobStarts < 3"
    lines = [
        "SYSTEM_PERIODIC_HOLD_NAMES = broken, restarted flag",
        f"SYSTEM_PERIODIC_HOLD_restarted = {RESTARTED}",
        f"{name} = {hold}",
        *([f"{name}_REASON = {reason}"] if (reason := chance.choice(REASONS)) else []),
        *([f"{name}_SUBCODE = size(Experiment)"] if chance.random() < 0.5 else []),
        f"SYSTEM_PERIODIC_REMOVE = {removal}",
        f"SYSTEM_PERIODIC_RELEASE = {release}",
        *(chance.choice(group) for group in OTHERS if chance.random() < 0.3),
    ]
    return Configuration(lines, [RESTARTED, hold, removal], release)


def unaccounted(installation: Installation) -> list[str]:
    """The settings that this condor_gridmanager has the names of, and that are neither generated nor excused."""
    program = installation.program("condor_gridmanager").read_bytes()
    read = {name.decode().lower() for name in re.findall(_SETTING, program)}
    if len(read) < 20:
        raise ValueError("condor_gridmanager names fewer settings than expected")
    generated = names_in([*(each for group in OTHERS for each in group), *(f"{name} =" for name in TIMERS)])
    return not_excused(read - generated, NOT_GENERATED)
