"""From the bytes of a YAML file to a tree of nodes that know their lines, within limits. No objects are built."""

import re

import yaml

# Room for an override for each of thousands of sites.
MAX_BYTES = 1024 * 1024
MAX_VALUES = 100_000
MAX_DEPTH = 20

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_INDENTATION = re.compile("^[ \t]+", re.MULTILINE)
_BEFORE_THE_VALUE = re.compile(r"^[- \t\xa0]*(?:\w+:[ \t\xa0]*)?", re.MULTILINE)
_QUOTE_IT = "put the value in single quotes"


class DocumentError(Exception):
    """A fault at one line of the file, counted from 1."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def line_of(item: yaml.Node | yaml.Event) -> int:
    return item.start_mark.line + 1 if item.start_mark else 1


def compose(data: bytes) -> yaml.Node | None:
    """The root node, or None for a file with nothing in it."""
    if len(data) > MAX_BYTES:
        raise DocumentError(1, "the file is larger than 1 MiB; is it the right file?")
    text = _decode(data).replace("\r\n", "\n").replace("\r", "\n")
    # No-break spaces come with text pasted from a web page, and YAML would take them for part of the key.
    text = _BEFORE_THE_VALUE.sub(lambda match: match[0].replace("\xa0", " "), text)
    try:
        return _compose(text)
    except yaml.MarkedYAMLError:
        # YAML forbids tabs as indentation. They are replaced only now, so that those inside valid values survive.
        text = _INDENTATION.sub(lambda match: match[0].replace("\t", "  "), text)
    try:
        return _compose(text)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None


def _decode(data: bytes) -> str:
    try:
        return str(yaml.reader.Reader(data).buffer).strip("\ufeff\0")  # It keeps a byte order mark, and adds a NUL.
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode":
            character = chr(error.character)
            place, problem = data.find(character.encode()), f"there is a control character, {character!a}"
        else:
            place, problem = error.position, f"this is not {error.encoding.upper()} text"
        raise DocumentError(data.count(b"\n", 0, place) + 1, f"{problem}; save the file as plain UTF-8 text") from None


def _compose(text: str) -> yaml.Node | None:
    _check_events(text)
    roots: list[yaml.Node] = [root for root in yaml.compose_all(text, _LOADER) if root.value != ""]
    if len(roots) > 1:
        raise DocumentError(line_of(roots[1]), "a second YAML document begins; take out the '---' above this line")
    return roots[0] if roots else None


def _check_events(text: str) -> None:
    """Measure the document as if its aliases were written out, before anything recurses into it."""
    total = 0
    sizes: dict[str | None, int] = {}
    unfinished: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _LOADER):
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            # YAML would silently drop the "!" of a constraint such as `! IsTest`.
            raise DocumentError(line_of(event), f"YAML reads a leading '!' as a tag; {_QUOTE_IT}")
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in unfinished):
                raise DocumentError(line_of(event), "this alias refers to itself; write the value out")
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            # Long values count for more, or aliases of one could add up to gigabytes.
            sizes[event.anchor] = 1 + len(event.value) // 100
            total += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unfinished.pop()
            sizes[anchor] = total - before
        if len(unfinished) > MAX_DEPTH:
            raise DocumentError(line_of(event), f"this is nested more than {MAX_DEPTH} deep; no setting needs that")
        if total > MAX_VALUES:
            raise DocumentError(line_of(event), f"with aliases written out, the file has over {MAX_VALUES:,} values")


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> DocumentError:
    # An unclosed quote or bracket, or a key with no colon, is noticed only lines later.
    noticed_late = re.search("quoted scalar|flow (mapping|sequence)|simple key", error.context or "")
    mark = error.context_mark if noticed_late else error.problem_mark
    lines = text.split("\n")
    index = min(mark.line if mark else 0, len(lines) - 1)
    return DocumentError(
        index + 1,
        f"{lines[index].strip()[:60]!r} is not valid YAML ({error.problem}); "
        f"check the indentation and the space after each colon, or {_QUOTE_IT}",
    )
