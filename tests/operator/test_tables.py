"""Tables are laid out by the room that text takes on a screen."""

import pytest
from rich.cells import cell_len

from gridmanager.cli.tables import Column, table


def test_wide_characters_keep_the_columns_in_line():
    lines = table([Column("OWNER"), Column("N", number=True)], [(["計算機", 1], None), (["ann", 22], None)])
    assert lines == ["OWNER    N", "計算機   1", "ann     22"]


@pytest.mark.parametrize("name", ["htcondor-ce-17.example.org", "計算機" * 5])
@pytest.mark.parametrize("width", [8, 9, 12])
def test_a_shortened_name_keeps_both_ends(name, width):
    shown = Column("SCHEDD").fit(name, width)
    assert (cell_len(shown), shown[0], shown[-1], "~" in shown) == (width, name[0], name[-1], True)
