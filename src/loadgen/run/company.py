"""Levels that are held at once. A figure counts only while the load of every other is beside it."""

from collections.abc import Iterable


class Company:
    """By variant. A level that is held alone is a company of one."""

    def __init__(self, variants: Iterable[str | None]) -> None:
        self.starting = set(variants)  # Those that lack their first replies.
        self.measuring = set(self.starting)  # Those that lack a verdict.
        self.left: list[str | None] = []  # Those whose load has ended, in that order.

    @property
    def waiting(self) -> bool:
        """Whether a level that has its verdict must keep up its load."""
        return bool(self.measuring) and not self.left
