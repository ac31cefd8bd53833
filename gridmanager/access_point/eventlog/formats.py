"""An event as text, XML or JSON."""

import json
import os
import time
from enum import IntFlag
from functools import lru_cache
from html import escape

from gridmanager.access_point.eventlog.events import INFORMATION, Event
from gridmanager.access_point.eventlog.fields import Scalar, literal, words

Job = tuple[int, int]

_JSON = json.JSONEncoder(ensure_ascii=False)


class Style(IntFlag):
    """HTCondor's format options. XML and JSON have the values that they have in UserLogUseXML."""

    XML = 1
    JSON = 2
    ISO_DATE = 4
    UTC = 8
    SUB_SECOND = 16


def parse_style(options: str | None, style: Style) -> Style:
    """Applies a list such as `UTC, !ISO_DATE` to `style`. As in HTCondor, an unknown option does nothing."""
    for option in words((options or "").upper()):
        flag = Style.__members__.get(option.removeprefix("!"), Style(0))
        if option == "LEGACY":
            style &= Style.XML | Style.JSON
        elif option == "!LEGACY":
            style |= Style.ISO_DATE
        else:
            style = style & ~flag if option.startswith("!") else style | flag
    return style


def render(event: Event, job: Job, moment: float, style: Style) -> str:
    if Style.JSON in style or Style.XML in style:
        fields = _all_fields(event, job, moment, style)
        if event.number == INFORMATION:
            fields["MyType"] = "JobAdInformationEvent"
        return _as_json(fields) if Style.JSON in style else _as_xml(fields)
    body = event.body
    if event.number == INFORMATION:
        body += "".join(
            f"{name} = {literal(field)}\n" for name, field in _all_fields(event, job, moment, style).items()
        )
    return f"{event.number:03} ({job[0]:03}.{job[1]:03}.000) {_heading_time(moment, style)} {body}...\n"


def _all_fields(event: Event, job: Job, moment: float, style: Style) -> dict[str, Scalar]:
    return {
        "MyType": event.name,
        "EventTypeNumber": event.number,
        "EventTime": _time(moment, "%Y-%m-%dT%H:%M:%S", Style.UTC in style, sub_second=True),
        "Cluster": job[0],
        "Proc": job[1],
        "Subproc": 0,
        **event.fields,
    }


def _heading_time(moment: float, style: Style) -> str:
    pattern = "%Y-%m-%d %H:%M:%S" if Style.ISO_DATE in style else "%m/%d %H:%M:%S"
    return _time(moment, pattern, Style.UTC in style, Style.SUB_SECOND in style)


@lru_cache(maxsize=8)
def _time(moment: float, pattern: str, utc: bool, sub_second: bool) -> str:
    whole = time.strftime(pattern, time.gmtime(moment) if utc else time.localtime(moment))
    return whole + (f".{int(moment % 1 * 1000):03}" if sub_second else "") + ("Z" if utc else "")


def _as_json(fields: dict[str, Scalar]) -> str:
    values = (_JSON.encode(field) if isinstance(field, str) else literal(field) for field in fields.values())
    return "{\n" + ",\n".join(f'  "{name}": {value}' for name, value in zip(fields, values, strict=True)) + "\n}\n"


def _as_xml(fields: dict[str, Scalar]) -> str:
    return (
        "<c>\n" + "".join([f'    <a n="{name}">{_element(field)}</a>\n' for name, field in fields.items()]) + "</c>\n"
    )


def _element(field: Scalar) -> str:
    if isinstance(field, str):
        # HTCondor's XML reader also undoes backslash escapes. With them, a byte that isn't UTF-8 leaves the XML valid.
        text = escape(field, quote=False).replace("\\", "\\\\").replace("\t", "\\t")
        return "<s>" + "".join(chr(byte) if byte < 128 else f"\\{byte:o}" for byte in os.fsencode(text)) + "</s>"
    if isinstance(field, bool):
        return '<b v="t"/>' if field else '<b v="f"/>'
    return f"<i>{field}</i>" if isinstance(field, int) else f"<r>{format(field, '.15E') if field else 0.0}</r>"
