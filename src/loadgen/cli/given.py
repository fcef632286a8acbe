"""The flags that the user gave, on the command line or in a profile."""

import difflib
import tomllib
from pathlib import Path
from typing import Any

import click

from loadgen.cli.flags import FLAGS, Flag
from loadgen.errors import LoadgenError

_MAX_PROFILE_BYTES = 1 << 20
_BY_KEY = {name.lstrip("-"): flag for flag in FLAGS for name in flag.opts if name != "--profile"}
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
    {"fixed_schedule"},
    {"periodic_concurrency_range"},
]
RULES = [{"precision", "max_duration"}, {"duration"}, {"request_count"}, _WINDOWS]


class Given(dict[str, Any]):
    """By click's names for the flags. One that was not given is absent."""

    def __init__(self, ctx: click.Context) -> None:
        source = click.core.ParameterSource.COMMANDLINE
        typed = {name: value for name, value in ctx.params.items() if ctx.get_parameter_source(name) == source}
        saved = _read_profile(Path(typed["profile"]), ctx) if "profile" in typed else {}
        for ways in (LOAD_MODES, RULES):
            if any(way & typed.keys() for way in ways):
                others = {name for way in ways if not way & typed.keys() for name in way}
                saved = {name: value for name, value in saved.items() if name not in others}
        super().__init__(saved | typed)
        self.warnings = [f"the stray argument {word!r} is ignored" for word in ctx.args[:1] if "header" not in typed]
        if ctx.args and "header" in typed:  # It may be the rest of a secret that lacked its quotes.
            self.warnings.append("a stray argument is ignored. Does a header lack its quotes?")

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


def _read_profile(path: Path, ctx: click.Context) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_PROFILE_BYTES + 1)
        if len(content) > _MAX_PROFILE_BYTES:
            raise ValueError(f"it has more than {_MAX_PROFILE_BYTES:,} bytes")
        table = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise LoadgenError(f"cannot read the profile {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise LoadgenError(f"the profile {path} is not UTF-8. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise LoadgenError(f'the profile {path} is not valid TOML: {error}\nA line reads: model = "yolo"') from None
    values: dict[str, Any] = {}
    for key, value in table.items():
        flag = _flag(key, path)
        if flag.name in values:
            raise LoadgenError(f"{path} gives {flag.opts[-1]} twice.")
        try:
            if (converted := _convert(flag, value, path.parent, ctx)) is not None:
                values[str(flag.name)] = converted
        except click.BadParameter as error:
            raise LoadgenError(f"{path}, key '{key}': {error.message}") from None
    return values


def _flag(key: str, path: Path) -> Flag:
    name = key.lstrip("-").replace("_", "-")
    if flag := _BY_KEY.get(name) or _BY_KEY.get(name.lower()):
        return flag
    nearest = difflib.get_close_matches(name.lower(), _BY_KEY, 1, cutoff=0)[0]
    raise LoadgenError(f"{path} has the unknown key '{key}'. Did you mean '{nearest}'?")


def _convert(flag: Flag, value: object, folder: Path, ctx: click.Context) -> object:
    if flag.is_flag or (flag.count and isinstance(value, bool)):
        return click.BOOL.convert(str(value), flag, ctx) or None
    values = value if isinstance(value, list) and flag.multiple else [value]
    if any(isinstance(each, bool) or not isinstance(each, str | int | float) for each in values):
        raise click.BadParameter(f'give text in quotes or a number, as in "{flag.metavar}".')
    texts = [str(each) for each in values]
    if any("\0" in text for text in texts):
        raise click.BadParameter("it holds a NUL character.")
    if flag.path:
        generated = ("random", "zero") if flag.name == "input_data" else ()
        texts = [text if text.lower() in generated else str(folder / Path(text).expanduser()) for text in texts]
    converted = tuple(flag.type.convert(text, flag, ctx) for text in texts)
    return (converted or None) if flag.multiple else converted[0]
