"""The flags that the user gave, on the command line or in a profile."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from loadgen.cli.flags import FLAGS
from loadgen.cli.profiles import read_profile
from loadgen.errors import LoadgenError

_WINDOWS = {
    "measurement_mode",
    "measurement_interval",
    "measurement_request_count",
    "stability_percentage",
    "max_trials",
}
# Each is a choice among ways. One made on the command line replaces the profile's.
LOAD_MODES = [
    {"concurrency_range", "first_concurrency", "last_concurrency"},
    {"request_rate_range"},
    {"request_intervals"},
    {"session_concurrency"},
    {"fixed_schedule"},
    {"periodic_concurrency_range"},
]
RULES = [{"precision", "max_duration"}, {"duration"}, {"request_count"}, _WINDOWS]


class Given(dict[str, Any]):
    """By click's names for the flags. One that was not given is absent."""

    def __init__(self, typed: Mapping[str, Any], stray: Sequence[str] = ()) -> None:
        saved = read_profile(Path(typed["profile"])) if "profile" in typed else {}
        self._models: list[dict[str, Any]] = saved.pop("models", [])
        self._typed, self._saved = typed, saved
        super().__init__(_overridden(saved, typed))
        self.warnings = [f"the stray argument {word!r} is ignored" for word in stray[:1] if "header" not in typed]
        if stray and "header" in typed:  # It may be the rest of a secret that lacked its quotes.
            self.warnings.append("a stray argument is ignored. Does a header lack its quotes?")

    @classmethod
    def from_context(cls, ctx: click.Context) -> "Given":
        source = click.core.ParameterSource.COMMANDLINE
        return cls(
            {name: each for name, each in ctx.params.items() if ctx.get_parameter_source(name) == source}, ctx.args
        )

    def models(self) -> "list[Given]":
        """The flags of each model that a profile lists, to be loaded at once. They share this one's warnings."""
        typed = {name: value for name, value in self._typed.items() if name != "profile"}
        models = [Given(_overridden(_overridden(self._saved, own), typed)) for own in self._models]
        for model in models:
            model.warnings = self.warnings
        return models

    def pick(self, **fields: str) -> dict[str, Any]:
        """The given ones of these flags, under the names of the fields that they fill."""
        return {field: self[name] for field, name in fields.items() if name in self}

    def idle(self, reason: str, *names: str) -> None:
        """Warns of flags that cannot take effect, and forgets them."""
        if present := [spell(name) for name in names if self.pop(name, None) is not None]:
            self.warnings.append(f"{', '.join(present)} {'has' if len(present) == 1 else 'have'} no effect {reason}")

    def refuse_with(self, name: str, *others: str) -> None:
        for other in others:
            if name in self and other in self:
                raise LoadgenError(f"{spell(name)} and {spell(other)} cannot be used together. Choose one.")


def spell(name: str) -> str:
    return next(flag.opts[0] for flag in FLAGS if flag.name == name)


def _overridden(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    replaced = {
        name
        for ways in (LOAD_MODES, RULES)
        if any(way & later.keys() for way in ways)
        for way in ways
        if not way & later.keys()
        for name in way
    }
    return {name: value for name, value in earlier.items() if name not in replaced} | dict(later)
