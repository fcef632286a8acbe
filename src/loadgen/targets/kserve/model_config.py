"""The settings that `loadgen tune` changes in a Triton model config, and a config as the text of config.pbtxt."""

import copy
from dataclasses import dataclass
from typing import Any

from loadgen.errors import LoadgenError
from loadgen.inputs.signature import Document
from loadgen.result import Settings

INSTANCES, BATCHING, BATCH_SIZE = "instances", "dynamic-batching", "max-batch-size"
DELAY, PREFERRED, PARAMETER = "queue-delay-us", "preferred-batch-size", "parameters."
ON, OFF, NONE = "on", "off", "none"


@dataclass(frozen=True)
class Tunable:
    """A model that does its own computing: the one that is measured, or a step of it."""

    name: str
    settings: Settings  # Only those that it has. Its parameters are left out unless they are to be tried.
    devices: int = 1  # How many instances it has for each one in its settings.
    least_batch_size: int = 1  # Triton unloads an ensemble whose step takes smaller batches than it does.
    sequence_slots: int = 1  # Of one instance.


def tunable(name: str, config: Document, parameters: list[str], least_batch_size: int) -> Tunable:
    devices = sum(len(group.get("gpus") or ()) or 1 for group in _tuned_groups(config))
    slots = int(config.get("max_batch_size") or 1) if "sequence_batching" in config else 1
    return Tunable(name, settings_of(config, parameters), devices or 1, least_batch_size, slots)


def settings_of(config: Document, parameters: list[str]) -> Settings:
    """`parameters` are the keys to include. One that the config lacks has the value ""."""
    settings: Settings = {}
    if groups := _tuned_groups(config):
        settings[INSTANCES] = int(groups[0].get("count", 1))
    if (most := int(config.get("max_batch_size", 0))) and "sequence_batching" not in config:
        batcher = config.get("dynamic_batching")
        settings |= {BATCHING: OFF if batcher is None else ON, BATCH_SIZE: most}
        if batcher is not None:
            sizes = [int(size) for size in batcher.get("preferred_batch_size", ())]
            settings[DELAY] = int(batcher.get("max_queue_delay_microseconds", 0))
            settings[PREFERRED] = preferred(sizes, most)
    for key in parameters:
        settings[PARAMETER + key] = config.get("parameters", {}).get(key, {}).get("string_value", "")
    return settings


def preferred(sizes: list[int], max_batch_size: int) -> int | str:
    """The setting for those of the sizes that fit. Triton fills in max_batch_size where a config names none."""
    sizes = [size for size in sizes if size <= max_batch_size]
    return NONE if sizes in ([], [max_batch_size]) else sizes[0] if len(sizes) == 1 else "+".join(map(str, sizes))


def preferred_sizes(setting: int | str) -> list[int]:
    return [] if setting == NONE else [int(size) for size in str(setting).split("+")]


def with_settings(config: Document, settings: Settings) -> dict[str, Any]:
    changed = copy.deepcopy(dict(config))
    present = settings_of(config, parameter_keys(settings))
    for group in _tuned_groups(changed):
        group["count"] = settings[INSTANCES]
    if any(settings.get(name) != present.get(name) for name in (BATCHING, BATCH_SIZE, DELAY, PREFERRED)):
        changed["max_batch_size"] = settings[BATCH_SIZE]
        batcher = changed.pop("dynamic_batching", {})
        if settings[BATCHING] == ON:
            batcher["max_queue_delay_microseconds"] = settings[DELAY]
            batcher["preferred_batch_size"] = preferred_sizes(settings[PREFERRED])
            changed["dynamic_batching"] = batcher
    for key in parameter_keys(settings):
        if (value := settings[PARAMETER + key]) != present[PARAMETER + key]:
            changed.setdefault("parameters", {})[key] = {"string_value": value}
    return changed


def parameter_keys(settings: Settings) -> list[str]:
    return [name.removeprefix(PARAMETER) for name in settings if name.startswith(PARAMETER)]


def _tuned_groups(config: Document) -> list[dict[str, Any]]:
    """The first instance group, and those with the same count. Any other was sized apart from it, and is left so."""
    groups = config.get("instance_group") or []
    return [group for group in groups if group.get("count", 1) == groups[0].get("count", 1)]


def pbtxt_lines(config: Document) -> list[str]:
    """A line for each field, and for each item of a list or map. Raises LoadgenError."""
    from google.protobuf import json_format, text_format
    from tritonclient.grpc.model_config_pb2 import ModelConfig

    try:
        message = json_format.ParseDict(config, ModelConfig())
    except json_format.ParseError as error:
        cause = str(error).partition("\n")[0]
        raise LoadgenError(
            f"tritonclient cannot read this server's model config: {cause}\nUpgrade it: pip install -U tritonclient"
        ) from None
    lines: list[str] = []
    for line in text_format.MessageToString(message, use_short_repeated_primitives=True).splitlines():
        if line[0] in " }":
            lines[-1] += f" {line.strip()}"
        else:
            lines.append(line)
    return lines
