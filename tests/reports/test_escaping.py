import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadgen.reports.escaping import cell, clean, one_line


def test_controls_are_spelt_out_and_ordinary_text_stays():
    assert clean("a\x1b[2J\x9b\u202e\rb\r\nmodèle 模型") == "a\\x1b[2J\\x9b\\u202e\\rb\nmodèle 模型"


@given(st.text(st.characters(), max_size=60))
def test_any_text_becomes_one_printable_line_of_bounded_length(text):
    assert one_line(text, 20).isprintable()
    assert len(one_line(text, 20)) <= 20


@pytest.mark.parametrize("text", ["=1", "+1", "-1", "@a", " \t=1", "\n=1"])
def test_no_cell_starts_a_formula(text):
    assert cell(text) == "'" + text.strip()
