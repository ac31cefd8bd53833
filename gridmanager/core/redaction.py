"""Blanks what looks like a token, a key or a password in a job's text. Every pattern takes linear time."""

import re

BLANK = "[blanked]"
CONTEXT = 4096  # Bytes to read before those that are wanted, so that a secret across that point is seen whole.
SHORTEST_WORDS = 3.5  # The mean length of the words and numbers in a name. In base64 it is under 2.

_COLOURS = re.compile(r"\x1b\[[0-9;]{0,30}[mK]")
_PEM_END = re.compile(r"-----END [A-Z0-9 ]{1,40}-----")
_PEM = re.compile(rf"-----BEGIN [A-Z0-9 ]{{1,40}}-----.*?(?:{_PEM_END.pattern}|\Z)", re.DOTALL)
_VALUE = r"""(?:"[^"\n]*+"?|'[^'\n]*+'?|[^\s&]++)"""
_NO_PATH = r"""(?!["']?/[a-z]++/)"""
_NO_WORD = r"(?!(?-i:[A-Z]?[a-z]{1,14})[.,:;]?(?:\s|$))"
_PASSWORD = r"(?:passw(?:or)?d|passphrase|secret|[_-]pass|[_-]pwd)"
_TOKEN = r"(?:token|key|credential|cookie|signature|authz|\bauth|\bsig)s?"
_LABELS = (
    r"""authorization["']?[ \t]{0,9}[=:][ \t]{0,9}["']?(?:(?:bearer|basic|token|negotiate) )?""",
    rf"\bbearer {_NO_WORD}",
    rf"""{_PASSWORD}["']?[ \t]{{0,9}}[=:][ \t]{{0,9}}""",
    rf" --(?:\w{{1,20}}+-){{0,3}}(?:{_PASSWORD}|{_TOKEN}) {_NO_PATH}",
    rf"""{_TOKEN}["']?[ \t]{{0,9}}=[ \t]{{0,9}}+{_NO_PATH}""",
    rf"""{_TOKEN}["']?:[ \t]{{0,9}}+{_NO_PATH}{_NO_WORD}""",
    rf"\b(?:{_PASSWORD}|token) (?:is )?{_NO_PATH}(?=\S{{0,40}}\d)(?=\S{{8}})",
)
_LABELLED = re.compile(rf"({'|'.join(_LABELS)}){_VALUE}", re.IGNORECASE)
_IN_URL = re.compile(r"(://[^\s/:@]{0,100}:)[^\s/@]{1,500}(?=@)")
_KNOWN = re.compile(
    r"eyJ[\w-]{4}[\w.=-]*+|\b(?:gh[pousr]_|github_pat_|glpat-|xox[a-z]-|sk-|hvs\.|AKIA|ASIA)[\w-]{12,}+"
    r"|\b[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\b",
    re.ASCII,
)
_RUN = re.compile(r"[\w+/-]{20,}+=*+", re.ASCII)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_UNBROKEN = re.compile(r"[A-Za-z0-9+]{20,}+")
# What follows a secret that was wrapped: its short last part, and its further lines.
_REST = re.compile(
    rf"{re.escape(BLANK)}(?:\.[\w-]++|\n(?![A-Z]?[a-z]+\.?$)(?:[\w+/=.-]|{re.escape(BLANK)})++$)++", re.ASCII | re.M
)


def redacted(text: str) -> str:
    """Also drops colour codes, which could hide a secret from the patterns."""
    text = _PEM.sub(BLANK, _COLOURS.sub("", text).replace("\r\n", "\n"))
    text = _KNOWN.sub(BLANK, _PEM_END.sub(BLANK, text))
    text = _IN_URL.sub(rf"\1{BLANK}", _LABELLED.sub(rf"\1{BLANK}", text))
    text = _RUN.sub(lambda run: BLANK if _is_random(run[0]) else run[0], text)
    return _REST.sub(BLANK, text)


def end_of(data: bytes, most: int) -> str:
    """The last `most` bytes or so as text, from the last `most + CONTEXT` of a file, or from all of a shorter one."""
    text = redacted(data[-most - CONTEXT :].decode(errors="backslashreplace"))
    if len(data) >= most + CONTEXT:  # Its first words may be the rest of a secret, or of the label before one.
        first, newline, rest = text.partition("\n")
        text = rest if rest.strip() else ("".join(first.split(None, 3)[3:]) or BLANK) + newline
    if len(text) <= most:
        return text
    kept = text[-most:]
    return kept[kept.rstrip().find("\n") + 1 :]


def _is_random(run: str) -> bool:
    """As against a path or a long name."""
    if any(len(part) >= 40 or _has_digits_inside(part) for part in _UNBROKEN.findall(run)):
        return True
    is_mixed = sum(map(str.isupper, run)) > len(run) / 10 and any(map(str.islower, run))
    return is_mixed and len(run) < SHORTEST_WORDS * len(_WORD.findall(run))


def _has_digits_inside(part: str) -> bool:
    return len(re.findall(r"\d[A-Za-z]", part)) >= 2
