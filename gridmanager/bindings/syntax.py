"""Checks on ClassAd expressions that people write and that we embed in larger ones."""

import re

# HTCondor's parser and evaluator recurse, and crash the process when the stack runs out.
MAX_DEPTH = 50
MAX_LENGTH = 10_000

_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_COMMENT = r"//[^\n]*|/\*.*?\*/"
_QUOTED_OR_GAP = re.compile(rf"({_QUOTED})|(?:\s|{_COMMENT})+", re.DOTALL)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


def single_line(text: str) -> str:
    """The expression with each run of comments and white space, outside its strings, turned into one space."""
    if len(text) > MAX_LENGTH:
        return text
    return _QUOTED_OR_GAP.sub(lambda match: match[1] or " ", text).strip()


def expression_error(text: str) -> str | None:
    """Why the text is not exactly one expression that is safe in parentheses on one line, or None if it is.

    Comments and line breaks are not safe there: take them out with `single_line` first.
    """
    if text == "true":
        return None
    if len(text) > MAX_LENGTH:
        return f"it is longer than {MAX_LENGTH:,} characters"
    if not text.strip():
        return "it is empty"
    if not text.replace("\t", " ").isprintable():
        return "it has a line break or a control character"
    code = re.sub(_QUOTED, "0", text)
    return _stray_character(code) or _bracket_error(code) or _parser_error(text, code)


def _stray_character(code: str) -> str | None:
    if "//" in code or "/*" in code:
        return "it has a comment, which would swallow what follows"
    if '"' in code or "'" in code:
        return "a quote is never closed"
    if foreign := re.search(r"[^\x00-\x7f]", code):
        return f"it has {foreign[0]!r} outside a string"
    return None


def _bracket_error(code: str) -> str | None:
    """The bindings stop at the end of the first expression, so they would not notice text that breaks out."""
    expected: list[str] = []
    for char in code:
        if char in _CLOSERS:
            expected.append(_CLOSERS[char])
            if len(expected) > MAX_DEPTH:
                return f"it is nested more than {MAX_DEPTH} deep"
        elif char in ")]}" and (not expected or expected.pop() != char):
            return f"a {char!r} has nothing to close"
        elif char == ";" and not expected:
            return "it has a ';', but must be one expression"
    return f"a {expected[-1]!r} is missing" if expected else None


def _parser_error(text: str, code: str) -> str | None:
    import classad2  # Slow to load, and most commands never get here.

    try:
        classad2.ExprTree(f"({text})")
    except (classad2.ClassAdException, ValueError):
        if re.search(r"(?<![=!<>?])=(?![=?!])", code):
            return "it does not parse (to compare, write == rather than =)"
        return "it does not parse"
    return None
