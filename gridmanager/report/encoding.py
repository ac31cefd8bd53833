"""JSON for programs to read."""

import json

import msgspec

_ENCODER = msgspec.json.Encoder(enc_hook=str)


def encode(value: object) -> bytes:
    """The value as one line of JSON, whatever its strings hold."""
    try:
        return _ENCODER.encode(value)
    except UnicodeEncodeError:
        # A file name that isn't UTF-8 arrives with lone surrogates, which only an escape can carry.
        return json.dumps(value, default=str, separators=(",", ":")).encode()
