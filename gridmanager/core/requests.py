"""A question for a child process. Each package that a child runs lists its own, in its `requests.py`."""

from typing import Any, ClassVar, Generic, TypeVar

import msgspec

Reply = TypeVar("Reply")


class Request(msgspec.Struct, Generic[Reply], tag=True):
    reply: ClassVar[Any]
