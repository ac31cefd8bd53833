"""Whether a schedd or a resource can be used."""

from enum import StrEnum


class Health(StrEnum):
    UNKNOWN = "unknown"
    UP = "up"
    DOWN = "down"
    DENIED = "denied"
