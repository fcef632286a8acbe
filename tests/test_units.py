import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadgen.units import number, quantity, size


@pytest.mark.parametrize(
    ("value", "unit", "in_a_table", "in_prose"),
    [
        (24_000, "us", "24.0 ms", "24 ms"),
        (999.7, "us", "1.00 ms", "999.7 us"),
        (999_990, "us", "1.00 s", "1 s"),
        (0.012345, "share", "1.23%", "1.234%"),
        (12_345.6, "tokens/s", "12,346 tokens/s", "12,346 tokens/s"),
        (100, "tokens", "100 tokens", "100 tokens"),
        (None, "infer/s", "-", "-"),
    ],
)
def test_a_quantity_has_its_unit(value, unit, in_a_table, in_prose):
    assert (quantity(value, unit), quantity(value, unit, prose=True)) == (in_a_table, in_prose)


def test_sizes_are_decimal():
    assert [size(amount) for amount in (450, 999.6, 90e6)] == ["450 B", "1.00 kB", "90.0 MB"]


@given(st.floats(1e-4, 1e12), st.booleans())
def test_a_number_reads_back_to_its_digits(value, prose):
    assert float(number(value, prose).replace(",", "")) == pytest.approx(value, rel=0.00051 if prose else 0.0051)
