"""The stages of reaching a site."""

import msgspec


class Stage(msgspec.Struct, frozen=True):
    """`ok` is None for one that doesn't apply or wasn't reached."""

    stage: str
    ok: bool | None
    detail: str
