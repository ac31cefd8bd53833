"""The one strict loader of the settings file, for start-up, `check` and reload."""

import os
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
import yaml

from gridmanager.core.text import printable
from gridmanager.drivers import GRID_TYPES, stock_settings
from gridmanager.settings.schema import NOT_IN_THE_FILE, Hook, Settings
from gridmanager.settings.values import quoted, read_choice, suggestion
from gridmanager.settings.yaml_document import MAX_BYTES, MAX_DEPTH, DocumentError, compose, line_of

DEFAULT_FILE = Path("/etc/gridmanager/gridmanager.yaml")

_WORDS_FOR_NOTHING = ("none", "nil", "no", "off", "false", "never")


class SettingsError(Exception):
    """The file can't be used. The text is one line: `FILE:LINE: KEY: what is wrong; what to do`."""


def locate(explicit: Path | str | None) -> Path | None:
    """The file to load, or None for the built-in defaults. A file that someone named is returned even if absent."""
    if named := explicit or os.environ.get("GRIDMANAGER_CONFIG"):
        return Path(named)
    try:
        DEFAULT_FILE.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        pass  # It may be there. `load` will say why it can't be read, which is better than running on defaults.
    return DEFAULT_FILE


def load(path: Path | None) -> Settings:
    if path is None:
        return Settings()
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        advice = "check the path and its permissions, or name another file with --config"
        raise SettingsError(printable(f"{path}: can't be read: {error.strerror}; {advice}")) from None
    try:
        root = compose(data)
        return Settings() if root is None else _Reader(path.resolve().parent).settings(root)
    except DocumentError as error:
        raise SettingsError(printable(f"{path}:{error.line}: {error}")) from None


class _Reader:
    """Walks the YAML nodes and the schema's annotations together, so that each error knows its line and key."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._fields: dict[type, dict[str, msgspec.structs.FieldInfo]] = {}
        self._keys: set[str] = set()

    def settings(self, root: yaml.Node) -> Settings:
        found = Settings(**self.section(root, Settings, ""))
        return msgspec.structs.replace(found, restated=(stock_settings.OURS & self._keys) - found.own)

    def section(self, node: yaml.Node, schema: type[msgspec.Struct], key: str) -> dict[str, Any]:
        """The values that this mapping gives, and no others."""
        if schema not in self._fields:
            self._fields[schema] = {
                field.name: field for field in msgspec.structs.fields(schema) if field.name not in NOT_IN_THE_FILE
            }
        fields = self._fields[schema]
        if not (_is_null(node) or isinstance(node, yaml.MappingNode)):
            advice = f"write 'key: value' lines, with keys from {', '.join(fields)}"
            raise _fault(node, key, f"expected a section, not {_describe(node)}; {advice}")
        given = {}
        for name, (name_node, value) in ({} if _is_null(node) else _entries(node, key)).items():
            if name not in fields:
                raise _fault(name_node, _join(key, name), f"unknown setting; {_key_advice(name, key, list(fields))}")
            given[name] = self._value(value, fields[name].type, _join(key, name))
            self._keys.add(_join(key, name))
        for name, field in fields.items():
            if field.required and given.get(name, ()) == ():
                raise _fault(node, _join(key, name), "this is missing or empty; every entry needs it")
        if schema is Settings and "grid_types" in given:
            given["grid_types"] = tuple(each for each in GRID_TYPES if each in given["grid_types"])
            if not given["grid_types"]:
                raise _fault(
                    _entries(node, key)["grid_types"][0],
                    "grid_types",
                    f"this is empty; list any of {', '.join(GRID_TYPES)}",
                )
        if schema is Hook and not given["command"][0].strip():
            raise _fault(node, _join(key, "command"), "the program's name is empty; write its path")
        return given

    def _value(self, node: yaml.Node, kind: Any, key: str) -> Any:
        origin, arguments = get_origin(kind), get_args(kind)
        if origin in (Union, UnionType) and NoneType in arguments:
            return self._optional(node, arguments[0], key)
        if origin is tuple:
            return self._list(node, arguments[0], key)
        if origin is None:
            return kind(**self.section(node, kind, key))
        if origin is Annotated and isinstance(arguments[1], type):
            return self.section(node, arguments[1], key)
        return self._scalar(node, kind, key)

    def _optional(self, node: yaml.Node, kind: Any, key: str) -> Any:
        if _is_null(node):
            return None
        # Taken at its word, `file: none` would log to a file called "none".
        if isinstance(node, yaml.ScalarNode) and not node.style and node.value.lower() in _WORDS_FOR_NOTHING:
            raise _fault(node, key, f"{quoted(node.value)} is not a value here; to leave this unset, write null")
        return self._value(node, kind, key)

    def _list(self, node: yaml.Node, kind: Any, key: str) -> tuple[Any, ...]:
        if _is_null(node):
            return ()
        if not isinstance(node, yaml.SequenceNode):
            advice = "write [first, second], or begin each item's line with '- '"
            raise _fault(node, key, f"expected a list, not {_describe(node)}; {advice}")
        return tuple(self._value(item, kind, f"{key}[{index}]") for index, item in enumerate(node.value))

    def _scalar(self, node: yaml.Node, kind: Any, key: str) -> Any:
        if _is_null(node):
            raise _fault(node, key, "this needs a value; give one, or take the line out to get the default")
        if not isinstance(node, yaml.ScalarNode):
            advice = "if the value has brackets or a colon, put it in single quotes"
            raise _fault(node, key, f"expected one value, not {_describe(node)}; {advice}")
        arguments = get_args(kind)
        try:
            value = read_choice(node.value, arguments) if get_origin(kind) is Literal else arguments[1](node.value)
        except ValueError as error:
            raise _fault(node, key, str(error)) from None
        # The daemon and its clients start in different folders, and must still agree on a relative path.
        return self._folder / value if isinstance(value, Path) else value


def _entries(node: yaml.Node, key: str, depth: int = 0) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    """A mapping's key and value nodes by name, with those that `<<` merges in."""
    if not isinstance(node, yaml.MappingNode) or depth > MAX_DEPTH:
        raise _fault(node, key, f"'<<' merges only sections, at most {MAX_DEPTH} deep; write the keys out")
    entries: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for name_node, value in node.value:
        if not isinstance(name_node, yaml.ScalarNode):
            raise _fault(name_node, key, f"expected a key, not {_describe(name_node)}; write 'key: value'")
        name = name_node.value
        if name in entries:
            message = f"this key is repeated; merge it with the one on line {line_of(entries[name][0])}"
            raise _fault(name_node, _join(key, name), message)
        entries[name] = (name_node, value)
    if "<<" in entries:
        _, merged = entries.pop("<<")
        for source in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
            entries = _entries(source, key, depth + 1) | entries
    return entries


def _key_advice(name: str, section: str, choices: list[str]) -> str:
    """Where a misplaced key belongs, or else which key was meant."""
    top = msgspec.structs.fields(Settings)
    if section and name in (field.name for field in top):
        return f"{name} belongs at the top level, so don't indent it"
    for field in top:
        for inner in getattr(field.type, "__struct_fields__", ()):
            if name == f"{field.name}.{inner}":
                return f"write '{inner}:' indented under '{field.name}:'"
    homes = [field.name for field in top if name in getattr(field.type, "__struct_fields__", ())]
    return f"{name} belongs indented under {' or '.join(homes)}" if homes else suggestion(name, choices)


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _describe(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return quoted(node.value)
    return "a list" if isinstance(node, yaml.SequenceNode) else "a section"


def _join(section: str, name: str) -> str:
    return f"{section}.{name[:60]}" if section else name[:60]


def _fault(node: yaml.Node, key: str, message: str) -> DocumentError:
    return DocumentError(line_of(node), f"{key}: {message}" if key else message)
