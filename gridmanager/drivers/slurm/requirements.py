"""The shell variables that the site's hook gets from a job's `CERequirements`, spelled as the blahp spells them."""

import re
from collections import Counter
from collections.abc import Iterator

import classad2

from gridmanager.bindings.ads import Ad, has, put, source, text, value
from gridmanager.bindings.syntax import expression_error
from gridmanager.drivers.transfers import UnfitError

_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|=[?!]=|[<>=!]=|&&|\|\||[\w.]+|\S""", re.DOTALL)
_NAME = re.compile(r"(?:\w+\.)*([A-Za-z_]\w*)", re.ASCII)
_INTEGER = re.compile(r"-?[0-9]+")
_AROUND = {"", "(", ")", "&&", "||", "?", ":", ","}
_SUFFIXES = {"==": "", "=?=": "", "is": "", "<": "_Max", "<=": "_Max", ">": "_Min", ">=": "_Min"}
_MIRRORED = {"": "", "_Max": "_Min", "_Min": "_Max"}
# At a CE, the job's author has no shell on this host. With these, the hook would run what the job says.
_OF_THE_SHELL = re.compile(
    r"PATH|IFS|ENV|HOME|CDPATH|GLOBIGNORE|TMPDIR|PS[0-4]|SHELL\w*|BASH\w*|LD_\w+|LC_\w+|LANG|SLURM_\w+|POSIXLY_CORRECT"
    r"|E?UID|PPID|OPTIND|S?RANDOM|SECONDS|HISTCMD|LINENO|MAILCHECK"
)


def is_variable(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not _OF_THE_SHELL.fullmatch(name)


def variables(ad: Ad) -> dict[str, str]:
    """Only whole numbers and strings count. A string keeps its double quotes, and loses its single ones."""
    pairs = _pairs(ad)
    return {name: literal.replace("'", "") for name, literal in pairs if is_variable(name.partition("[")[0])}


def _pairs(ad: Ad) -> Iterator[tuple[str, str]]:
    if has(ad, "remote_CERequirements"):
        given = text(ad, "remote_CERequirements")
        if given and (error := expression_error(given)):
            raise UnfitError(f"remote_CERequirements is no expression: {error}")
        yield from unwind(given if given is not None else _written(ad, "remote_CERequirements"))
    elif (names := text(ad, "CERequirements")) is not None:
        yield from _literals(ad, re.findall(r"[^\s,]+", names))
    elif has(ad, "CERequirements"):
        written = _written(ad, "CERequirements")
        nested = ad["CERequirements"] if written.startswith("[") else None
        yield from _literals(nested, list(nested)) if isinstance(nested, classad2.ClassAd) else unwind(written)


def _written(ad: Ad, name: str) -> str:
    return next(written for each, written in source(ad).items() if each.lower() == name.lower())


def _literals(ad: Ad, names: list[str]) -> Iterator[tuple[str, str]]:
    for name in filter(is_variable, names):
        if type(found := value(ad, name)) is int:
            yield name, str(found)
        elif isinstance(found, str):
            put(holder := classad2.ClassAd(), "it", found)
            yield name, repr(holder.lookup("it"))


def unwind(expression: str) -> Iterator[tuple[str, str]]:
    """Each comparison of a name with a literal, and each `member(literal, name)`, wherever it stands."""
    tokens, members = ["", *_TOKEN.findall(expression), "", "", "", "", ""], Counter[str]()
    for at in range(1, len(tokens) - 5):
        before, left, operator, right, after, last = tokens[at - 1 : at + 5]
        if before.lower() == "member" and (left, right, last) == ("(", ",", ")"):
            if (name := _NAME.fullmatch(after)) and _is_literal(operator):
                yield f"{name[1]}[{members[name[1]]}]", operator
                members[name[1]] += 1
        elif operator in _SUFFIXES and {before, after} <= _AROUND:
            suffix = _SUFFIXES[operator]
            if _is_literal(left):
                left, right, suffix = right, left, _MIRRORED[suffix]
            if (name := _NAME.fullmatch(left)) and (_INTEGER.fullmatch(right) if suffix else _is_literal(right)):
                yield name[1] + suffix, right


def _is_literal(token: str) -> bool:
    return bool(_INTEGER.fullmatch(token)) or (len(token) > 1 and token.startswith('"'))
