"""Flags from a TOML file, or from any other mapping."""

import difflib
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from loadgen.cli.flags import FLAGS, GROUPS, Flag
from loadgen.errors import LoadgenError

_MAX_PROFILE_BYTES = 1 << 20
_BY_KEY = {name.lstrip("-"): flag for flag in FLAGS for name in flag.opts if name != "--profile"}
_WHOLE_RUN = [
    *GROUPS["Measurement"],
    *GROUPS["Gates"],
    *GROUPS["Reports"],
    _BY_KEY["latency-threshold"],
    _BY_KEY["slo"],
]


def read_profile(path: Path) -> dict[str, Any]:
    """Its flags, and under "models" those of each model that it lists."""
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
    models = table.pop("models", [])
    if not isinstance(models, list) or not all(isinstance(model, dict) for model in models):
        raise LoadgenError(
            f"{path}: each of several models is a table of its own, which starts with the line [[models]]"
        )
    listed = [read_flags(model, str(path), path.parent) for model in models]
    if shared := next((flag for flag in _WHOLE_RUN for model in listed if flag.name in model), None):
        raise LoadgenError(f"{path}: {shared.opts[-1]} holds for all models. Move it above the first [[models]].")
    return read_flags(table, str(path), path.parent) | {"models": listed}


def read_flags(table: Mapping[str, object], source: str, folder: Path) -> dict[str, Any]:
    """Takes flags by the names that users type, and gives them by click's. Paths are relative to the folder.

    A switch that is off is False, so that it can override one that is on.
    """
    values: dict[str, Any] = {}
    for key, value in table.items():
        flag = _flag(key, source)
        if flag.name in values:
            raise LoadgenError(f"{source} gives {flag.opts[-1]} twice.")
        try:
            if (converted := _convert(flag, value, folder)) is not None:
                values[str(flag.name)] = converted
        except click.BadParameter as error:
            raise LoadgenError(f"{source}, key '{key}': {error.message}") from None
    return values


def _flag(key: str, source: str) -> Flag:
    name = key.lstrip("-").replace("_", "-")
    if flag := _BY_KEY.get(name) or _BY_KEY.get(name.lower()):
        return flag
    nearest = difflib.get_close_matches(name.lower(), _BY_KEY, 1, cutoff=0)[0]
    raise LoadgenError(f"{source} has the unknown key '{key}'. Did you mean '{nearest}'?")


def _convert(flag: Flag, value: object, folder: Path) -> object:
    if flag.is_flag or (flag.count and isinstance(value, bool)):
        return click.BOOL.convert(str(value), flag, None)
    values = value if isinstance(value, list) and flag.multiple else [value]
    if any(isinstance(each, bool) or not isinstance(each, str | int | float) for each in values):
        raise click.BadParameter(f'give text in quotes or a number, as in "{flag.metavar}".')
    texts = [str(each) for each in values]
    if any("\0" in text for text in texts):
        raise click.BadParameter("it holds a NUL character.")
    if flag.path:
        if "" in texts:
            raise click.BadParameter("the path is empty.")
        generated = ("random", "zero") if flag.name == "input_data" else ()
        expand = os.path.expanduser  # pathlib's raises for a name such as ~data.json.
        texts = [text if text.lower() in generated else str(folder / expand(text)) for text in texts]
    converted = tuple(flag.type.convert(text, flag, None) for text in texts)
    return (converted or None) if flag.multiple else converted[0]
