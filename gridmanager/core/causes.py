"""Why an attempt went wrong: the line that says so, what like lines share, and the worker nodes that stand out."""

import re
from collections.abc import Mapping
from typing import Literal, TypeAlias

import msgspec

from gridmanager.core.redaction import BLANK, redacted
from gridmanager.core.text import printable

LONGEST_CAUSE = 300  # Characters.
LONGEST_NODE = 100
STDERR_BYTES = 8192  # Of its end, in which the cause is sought.
MOST_LINES = 100
MOST_NODES = 3
LEAST_ON_A_NODE = 3  # Attempts.
NODE_LEAD = 4  # A node stands out with this many times the attempts of any that doesn't.

Kind: TypeAlias = Literal["failed", "held", "missing", "short"]
Source: TypeAlias = Literal["stderr", "site", "exit"]

_SAYS_NOTHING = re.compile(
    r"\W*$|\++ |\s+(at |from |File \"|#\d)|\s*\.\.\. \d+ more|(real|user|sys)\s+\d|[=*#-]{3,}.*[=*#-]{3}$"
    r"|\W*(\w+ ){0,2}(exit(ing|ed)?|abort(ing|ed)?|giving up|clean(ing)? ?up|done|finished|bye)"
    r"( with)?( exit| return)?( code| status)?[\W\d]*$",
    re.IGNORECASE,
)
_ALARMING = re.compile(r"error|fatal|fail", re.IGNORECASE)
_DAY, _MONTH = "Mon|Tue|Wed|Thu|Fri|Sat|Sun", "Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec"
_CLOCK = r"\d\d?:\d\d:\d\d(?:[.,]\d+)?(?: [AP]M)?(?:Z| ?[+-]\d\d:?\d\d| (?:UTC|GMT|[A-Z]{1,2}[SDE]T)\b)?"
_TIME = re.compile(
    rf"\b(?:(?:{_DAY}),? )?(?:(?:{_MONTH}) +\d\d?|\d\d? (?:{_MONTH}) \d{{4}}|\d{{2,4}}[-/]\d\d[-/]\d{{2,4}})"
    rf"(?:[T _]{_CLOCK}(?: \d{{4}}\b)?)?|\b{_CLOCK}"
)
_LEADING_TIME = re.compile(r"^[\[(]?<time>[\])]?[ :|-]*")
_FILE_ENDING = r"sh|py|so|txt|log|out|err|gz|tgz|xz|tar|json|xml|conf|cfg|ini|root|sif|pem|dat|cc|cpp|yaml|yml"
_KEPT = (
    r"(?i:/cvmfs/|\brepo(?:sitory)? )[\w.-]+|\.so(?:\.\d+)+|GLIBC\w*_[\d.]+|\\x[\da-f]{2}"
    r"|(?i:\b(?:code|status|errno|error|signal|http)[ =:(]{1,3}\d{1,3}\b(?!\.\d))"
    r"|(?i:\b(?:x86_64|aarch64|python[23]|el\d\d?|sha\d+|md5|utf-8|x509|ipv[46]|s3)\b)"
)
_HOST = (
    r"slot[\d_]*@[\w.-]*\w|<[\d\[][^<> ]*>|\b\d{1,3}(?:\.\d{1,3}){3}\b|\b(?:[\da-f]{0,4}:){3,7}[\da-f]{1,4}\b"
    r"|(?<=://)[\w.-]+"
    rf"|(?<![\w./-])(?:[a-z\d-]+\.){{2,}}(?!(?:{_FILE_ENDING})\b)[a-z]{{2,12}}(?![\w-]|\.\w)"
    rf"|(?<![\w./-])[a-z-]+\d[a-z\d-]*\.(?!(?:{_FILE_ENDING})\b)[a-z]{{2,12}}(?![\w-]|\.\w)"
)
_ID = (
    rf"{re.escape(BLANK)}|(?:(?<=glide_)|(?<=tmp\.)|(?<=/tmp))\w{{6,10}}\b|\b0x[\da-f]+|\b(?=[a-f]*\d)[\da-f]{{6,}}\b"
    r"|(?<=[_./-])(?=[a-zA-Z]*\d+[a-zA-Z]|[A-Z]*[a-z]+[A-Z])[a-zA-Z\d]{6}\b(?!\.)|\d+(?:[._-]\d+)*"
)
_PARTICULAR = re.compile(rf"(?P<kept>{_KEPT})|(?P<host>{_HOST})|{_ID}")
_NAMED_NODE = re.compile(
    r"(?:\bslot[\d_]*@|\b(?:hostname|(?:worker ?|on )node|running on(?: host)?)[ =:]+(?=[a-z-]*(?:\d|\.\w)))"
    r"([a-z](?:[\w.-]*\w)?)",
    re.IGNORECASE,
)


class Remains(msgspec.Struct, gc=False):
    """What an attempt left behind. `diagnosis` is the site's own, and `line` is from stderr, so it is private."""

    node: str | None = None
    diagnosis: str | None = None
    line: str | None = None  # Empty if stderr was read and says nothing.


class FailedAttempt(msgspec.Struct, gc=False):
    """`resource` is a GridResource. `text` is what was said, by its `source`, and `cause` is that in general terms.

    Only the job's `account` and operators may see these two. One that is not `blamed` met a routine limit.
    """

    time: float
    resource: str
    owner: str
    account: str
    group: str
    job: str
    remote_id: str
    kind: Kind
    outcome: str
    blamed: bool
    run_seconds: float | None
    node: str | None = None
    source: Source = "exit"
    text: str = ""
    cause: str = ""

    def explain(self, remains: Remains) -> None:
        """Takes in what has been learnt. The site's word stands over stderr, and that over the bare outcome."""
        self.node = remains.node or self.node or named_node(remains.diagnosis or "")
        if remains.diagnosis:
            self.source, self.text = "site", one_line(redacted(remains.diagnosis))
        elif remains.line and self.source != "site":
            self.source, self.text = "stderr", remains.line
        self.text = self.text or self.outcome
        self.cause = self.outcome if self.source == "exit" else in_general(self.text, self.node)


def one_line(text: str) -> str:
    """Of a long one it keeps both ends, since the cause tends to come last."""
    line, half = printable(" ".join(text.split())), LONGEST_CAUSE // 2
    return line if len(line) <= LONGEST_CAUSE else f"{line[: half - 5]} ... {line[-half:]}"


def in_stderr(end: str) -> Remains:
    """Takes the end of a job's stderr, with its secrets blanked."""
    last = [line.rstrip() for line in re.split(r"[\n\r]", end) if line.strip()][-MOST_LINES:]
    lines = [line for line in last if line.strip() != BLANK and not _is_binary(line)]
    telling = (line for line in reversed(lines) if not _says_nothing(line))
    line = next(telling, lines[-1] if lines else "")
    return Remains(named_node(end), line=one_line(line))


def _is_binary(line: str) -> bool:
    odd = 4 * line.count("\\x") + sum(not char.isprintable() and char != "\t" for char in line)
    return odd > len(line) / 2


def _says_nothing(line: str) -> bool:
    """Such as a shell's trace, a frame of a stack, a banner or a farewell."""
    bare = _LEADING_TIME.sub("", _TIME.sub("<time>", line)).replace(BLANK, "")
    found = _SAYS_NOTHING.match(bare[:LONGEST_CAUSE])
    return bool(found) and not (bare[:1] in "=*#-" and _ALARMING.search(bare))


def in_general(text: str, node: str | None = None) -> str:
    """Less its times, hosts and ids, so that like texts are equal. Error numbers and repositories stay."""
    for name in dict.fromkeys([node, node.partition(".")[0]] if node else ()):
        text = re.sub(rf"(?<![\w.@-]){re.escape(name)}(?![\w-]|\.\w)", "<host>", text)
    text = _LEADING_TIME.sub("", _TIME.sub("<time>", text)) or text
    return _PARTICULAR.sub(lambda found: found["kept"] or ("<host>" if found["host"] else "#"), text)[:LONGEST_CAUSE]


def node_name(said: str | None) -> str | None:
    """From a slot's name or a host's, as a site gives it."""
    found = re.fullmatch(r"[\w.:-]+", (said or "").rpartition("@")[2], re.ASCII)
    return found[0] if found and len(found[0]) <= LONGEST_NODE else None


def named_node(text: str) -> str | None:
    found = _NAMED_NODE.search(text)
    return node_name(found[1]) if found else None


def standing_out(counts: Mapping[str, int]) -> list[tuple[str, int]]:
    """The few nodes that have far more of these attempts than any other, the worst first."""
    ranked = sorted(counts.items(), key=lambda each: (-each[1], each[0]))
    for many in range(min(len(ranked), MOST_NODES), 0, -1):
        least, following = ranked[many - 1][1], ranked[many][1] if many < len(ranked) else 0
        # Several nodes with nothing to compare them with may be all that the site has.
        if least >= max(LEAST_ON_A_NODE, NODE_LEAD * following) and (following or many == 1):
            return ranked[:many]
    return []
