import numpy as np
import pytest
from matplotlib.figure import Figure

from loadgen.reports.html.labels import name_points


@pytest.mark.parametrize(("bars", "hides"), [(1, False), (101, True)])
def test_a_name_keeps_off_interval_bars_or_hides_those_that_it_cannot_avoid(bars, hides):
    axes = Figure().subplots()
    axes.set(xlim=(0, 1), ylim=(0, 1))
    places = np.linspace(0, 1, bars + 2)[1:-1]
    axes.errorbar(places, [0.5] * bars, yerr=0.5, fmt="o")
    name_points(axes, [("16 (knee)", (0.5, 0.5), "black")], [(0.5, 0.5)])
    (text,) = axes.texts
    box = text.get_window_extent().transformed(axes.transData.inverted())
    assert any(box.x0 < at < box.x1 for at in places) == hides == (text.get_bbox_patch() is not None)
