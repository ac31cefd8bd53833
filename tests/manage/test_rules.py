"""The parts of manage mode that need the bindings but no daemon."""

import classad2
from hypothesis import example, given
from hypothesis import strategies as st

from gridmanager.bindings.ads import text
from gridmanager.drivers.condor import copy as remote_job

PIECES = [*"$$$(()):[] #,a", "$(", "$$(", "ENV", "DOLLAR", "$F", "$INT(", "item0"]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
@example("$(DOLLAR)")
@example("$INT($")
@example("$(a:$)")
def test_macro_expansion_leaves_any_text_as_it_was(words):
    description, _ = remote_job.description([{"Text": f'"{words}"'}])
    assert text(classad2.ClassAd(f"[Text = {description.expand('MY.Text')}]"), "Text") == words
