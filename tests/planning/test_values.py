"""The parsers of single flags' values."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadgen.errors import LoadgenError
from loadgen.plan import Endpoint
from loadgen.planning import values
from loadgen.targets import addresses


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=3), st.sampled_from([1, 8]))
def test_a_range_reads_back(numbers, divisor):
    numbers = [number / divisor for number in numbers]
    assert values.parse_range("-r", ":".join(map(str, numbers)), divisor == 1, 1000) == (*numbers, 1, 1)[:3]


@given(st.text(min_size=1), st.lists(st.integers(0, 10**9), min_size=1, max_size=5))
def test_a_shape_reads_back_under_any_name(name, sizes):
    assert values.parse_shapes([f"{name}:{','.join(map(str, sizes))}"]) == {name: tuple(sizes)}


@given(st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False, allow_infinity=False) | st.text())
def test_a_parameter_reads_back_with_its_type(value):
    kind = {bool: "bool", int: "INT", float: "double", str: "String"}[type(value)]
    parsed = values.parse_parameters([f"name:{value}:{kind}"])["name"]
    assert (parsed, type(parsed)) == (value, type(value))


@given(st.ip_addresses(), st.integers(1, 65535), st.sampled_from(["", "http://", "https://", "grpc://", "grpcs://"]))
def test_an_address_reads_back(address, port, scheme):
    endpoint = Endpoint(str(address), port, scheme.endswith("s://"))
    assert addresses.parse_url("-u", f"{scheme}{endpoint}").endpoint("http", False) == endpoint


PIECES = st.sampled_from(
    [*":,.-[]@/% \r\n", "0", "1", "65536", "e", "nan", "://", "http", "a", "int", "uint", "é", "℀"]
)


@settings(max_examples=300)
@given(st.lists(PIECES, max_size=10).map("".join))
def test_any_text_is_refused_or_read_as_something_sound(text):
    with suppress(LoadgenError):
        start, end, step = values.parse_range("-r", text, False, 1000)
        assert 0 < start <= 1000 and 0 < (end or 1) <= 1000 and step > 0
    with suppress(LoadgenError):
        assert all(size >= 0 for shape in values.parse_shapes([text]).values() for size in shape)
    with suppress(LoadgenError):
        assert len(values.parse_parameters([text])) == 1
    with suppress(LoadgenError):
        assert "".join(*addresses.parse_headers([text], "http").items()).isprintable()
    with suppress(LoadgenError):
        shown = str(addresses.parse_url("-u", text).endpoint("http", False))
        assert shown.isascii() and shown.isprintable() and " " not in shown


@pytest.mark.parametrize("text", ["0:8:x2", "1:9999:x2", "1,9999"])
def test_an_error_in_a_part_of_a_range_quotes_the_whole(text):
    with pytest.raises(LoadgenError, match=f"--concurrency-range '?{text}'? is"):
        values.parse_levels("--concurrency-range", text, True, 100)
