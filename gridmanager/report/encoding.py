"""JSON for programs to read."""

import json

_ENCODER = json.JSONEncoder(default=str, separators=(",", ":"))


def encode(value: object) -> bytes:
    """One line of ASCII. Its escapes carry any string, even the lone surrogates of a file name that isn't UTF-8."""
    return _ENCODER.encode(value).encode()
