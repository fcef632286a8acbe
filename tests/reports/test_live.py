import io
import re
import threading
from dataclasses import replace

from rich.console import Console

from loadgen.reports.terminal import LiveView, sparkline
from tests.reports.runs import HOSTILE, level, run, sweep

COLOUR = re.compile(r"\x1b\[[\d;]*3[1-7]m")


def terminal(**environment):
    return Console(
        file=io.StringIO(), force_terminal=True, width=80, height=24, _environ={"TERM": "xterm"} | environment
    )


def last_frame(console):
    return re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", console.file.getvalue().split("\x1b[2K")[-1])


def test_it_shows_finished_levels_and_the_current_one_then_clears_itself():
    console, threads = terminal(), threading.active_count()
    with LiveView(console) as view:
        view.begin(sweep(), "concurrency 110")
        view.update(0.25, 0.0, None, 0, "warming up")
        view.update(0.5, 6448.0, 6196.0, 3, "within 4%")
        frame = last_frame(console)
        assert threading.active_count() <= threads
    assert "10,000" in frame
    assert [line.split() for line in frame.splitlines()[-4:]] == [
        ["concurrency", "110", "0.5", "s", "3", "errors"],
        ["throughput", "6,448", "infer/s", "█"],
        ["mean", "latency", "6.20", "ms", "█"],
        ["within", "4%"],
    ]
    assert not last_frame(console).strip()


def test_a_long_sweep_leaves_room_for_the_current_level():
    console = terminal()
    with LiveView(console) as view:
        view.begin(replace(run(), levels=tuple(level(concurrency=n) for n in range(1, 101))), HOSTILE)
        view.update(1.0, 5.0, 100.0, 0, HOSTILE)
        lines = last_frame(console).splitlines()
    assert len(lines) < 24
    assert any(line.split()[:1] == ["100"] for line in lines)
    assert lines[-2].startswith("mean latency")
    assert "\x1b[2J" not in console.file.getvalue()


def test_no_color_is_honoured():
    coloured, bare = terminal(), terminal(NO_COLOR="1")
    for console in (coloured, bare):
        with LiveView(console) as view:
            view.begin(sweep(), "concurrency 1")
            view.update(1.0, 5.0, 100.0, 2, "")
    assert COLOUR.search(coloured.file.getvalue())
    assert not COLOUR.search(bare.file.getvalue())


def test_a_sparkline_rises_from_zero_and_shows_a_stall_as_a_gap():
    assert sparkline([1, 2, 4, 7, 0, None, 7]) == "▂▃▅█  █"
    assert sparkline([99, 100, 101]) == "███"
