"""The flags that the user gave, on the command line or in a profile."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from loadgen.cli.flags import FLAGS
from loadgen.cli.profiles import read_profile
from loadgen.errors import LoadgenError
from loadgen.secrecy import HIDDEN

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
        super().__init__(_switched_on(_overridden(saved, typed)))
        for flag in FLAGS:  # Such as an unset shell variable.
            if flag.path and (self.get(str(flag.name)) == "" or (flag.multiple and "" in self.get(str(flag.name), ()))):
                raise LoadgenError(f"{flag.opts[0]} is given an empty path.")
        self.warnings: list[str] = []
        if stray and ("header" in typed or re.search("[:@]", " ".join(stray))):  # It may be part of a secret.
            self.warnings.append("a stray argument is ignored. Does it lack its flag, or a header its quotes?")
        elif stray:
            self.warnings.append(f"the stray argument {stray[0]!r} is ignored")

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

    def arguments(self) -> list[str]:
        """What was typed, in a form that can be saved: without header values, or the credentials in addresses."""
        words = []
        for flag in (flag for flag in FLAGS if flag.name in _switched_on(self._typed)):
            value = self._typed[str(flag.name)]
            for text in map(str, value if flag.multiple else [value]):
                if flag.name == "header":
                    text = f"{text.partition(':')[0]}: {HIDDEN}" if ":" in text else HIDDEN
                elif flag.name in ("url", "versus", "ray_address", "metrics_url"):
                    text = re.sub(r"[^/,]*@", f"{HIDDEN}@", text)
                words += flag.opts[:1] if flag.is_flag or flag.count else [flag.opts[0], text]
        return words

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


def _switched_on(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not False}


def _overridden(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    chosen = _switched_on(later).keys()
    replaced = {
        name
        for ways in (LOAD_MODES, RULES)
        if any(way & chosen for way in ways)
        for way in ways
        if not way & chosen
        for name in way
    }
    return {name: value for name, value in earlier.items() if name not in replaced} | dict(later)
