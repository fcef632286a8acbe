from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from loadgen.memory import regions
from loadgen.memory.layout import Slices, slice_bytes


@given(st.dictionaries(st.sampled_from("ABC"), st.integers(1, 1000), min_size=1), st.integers(1, 5))
def test_slices_are_aligned_apart_and_inside_the_region(sizes, count):
    slices = Slices(regions.Handle("system", "r", slice_bytes(sizes) * count), sizes, count)
    places = sorted((at.offset, at.size) for slot in range(count) for at in slices.places(slot).values())
    assert all(offset % 256 == 0 for offset, _ in places)
    assert all(sum(one) <= other[0] for one, other in pairwise([*places, (slices.region.size, 0)]))
