"""A whole run: `levels` chooses and holds its levels, and `record` keeps what they show."""

from loadgen.runner.levels import Runner
from loadgen.runner.record import Observer, Rows

__all__ = ["Observer", "Rows", "Runner"]
