import pytest
from hypothesis import given
from hypothesis import strategies as st

from gridmanager.core.text import iso, printable, span


@pytest.mark.parametrize(
    ("seconds", "text"), [(-1, "0s"), (59.6, "1m"), (61, "1m1s"), (3601, "1h"), (7500, "2h5m"), (90061, "1d1h")]
)
def test_span(seconds, text):
    assert span(seconds) == text


def test_times_are_utc():
    assert iso(86400.5) == "1970-01-02T00:00:00.500Z"


def test_escapes_are_shown_and_letters_are_kept():
    assert printable("é\n\x1b[2J\u202e") == "é\\n\\x1b[2J\\u202e"


@given(st.text(st.characters(exclude_categories=())))
def test_any_text_becomes_one_printable_line(text):
    assert printable(text).isprintable()
