"""Bytes in a job's text that are not UTF-8, such as a Latin-1 letter in a path or a hold reason.

A child has each as a surrogate escape, which is what `os` takes and gives. MessagePack, JSON and SQLite refuse those,
so in the service each has a stand-in from the last private-use plane. Every message is translated as it leaves or
enters a child, and nothing is lost either way. People are shown such a byte as `\\xe9`.
"""

import copy
import dataclasses
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_SURROGATE, _STAND_IN = 0xDC00, 0x10FE00  # Each plus the byte.
_TO_CARRY = re.compile("[\udc80-\udcff\U0010fe80-\U0010feff]")  # A stand-in that a job really has goes as its bytes.
_ENCODED = re.compile(b"\xf4\x8f[\xba\xbb][\x80-\xbf]")  # Any stand-in, in UTF-8.
_TO_SURROGATES = {_STAND_IN + byte: _SURROGATE + byte for byte in range(0x80, 0x100)}


def is_stray(char: str) -> bool:
    return _TO_CARRY.match(char) is not None


def as_bytes(text: str) -> bytes:
    """In a child."""
    return text.encode(errors="surrogateescape")


def shown(text: str) -> str:
    return _TO_CARRY.sub(lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", text)


def shown_in_json(encoded: bytes) -> bytes:
    return _ENCODED.sub(lambda found: b"\\" + shown(found[0].decode()).encode(), encoded)


def pack(message: object) -> bytes:
    """In a child: MessagePack for the service."""
    try:
        if not _ENCODED.search(data := msgspec.msgpack.encode(message)):
            return data
    except UnicodeEncodeError:
        pass
    return msgspec.msgpack.encode(_translated(message, _with_stand_ins))


def unpack(data: bytes, decode: Callable[[bytes], T]) -> T:
    """In a child: a message from the service."""
    return _translated(decode(data), _with_surrogates) if _ENCODED.search(data) else decode(data)


def _with_stand_ins(text: str) -> str:
    return _TO_CARRY.sub(lambda found: "".join(chr(_STAND_IN + byte) for byte in as_bytes(found[0])), text)


def _with_surrogates(text: str) -> str:
    return as_bytes(text.translate(_TO_SURROGATES)).decode(errors="surrogateescape")


def _translated(message: Any, translate: Callable[[str], str]) -> Any:
    if type(message) is str:
        return message if message.isascii() else translate(message)
    if isinstance(message, dict):
        return {_translated(key, translate): _translated(each, translate) for key, each in message.items()}
    if isinstance(message, list | tuple | set | frozenset):
        return getattr(message, "_make", type(message))(_translated(each, translate) for each in message)
    if isinstance(message, msgspec.Struct):
        fields = {name: _translated(getattr(message, name), translate) for name in message.__struct_fields__}
        return msgspec.structs.replace(message, **fields)
    if dataclasses.is_dataclass(message):
        message = copy.copy(message)
        for field in dataclasses.fields(message):
            object.__setattr__(message, field.name, _translated(getattr(message, field.name), translate))
    return message
