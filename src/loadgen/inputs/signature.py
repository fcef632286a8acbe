"""What a model takes and gives, from its KServe metadata and, where the server has one, its Triton config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Document = Mapping[str, Any]


@dataclass(frozen=True)
class TensorSpec:
    name: str
    datatype: str
    shape: tuple[int, ...]  # -1 is a variable size. Without the batch dimension where max_batch_size is above 0.
    optional: bool = False
    is_shape_tensor: bool = False


@dataclass(frozen=True)
class Signature:
    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    max_batch_size: int | None = 0  # 0 has no batch dimension. None is a server with no config: shapes are whole.
    platform: str = ""
    scheduler: Literal["none", "dynamic", "sequence", "ensemble"] = "none"
    sequences: bool = False
    decoupled: bool = False
    response_cache: bool = False
    steps: tuple[tuple[str, str], ...] = ()  # Of an ensemble: name, and version or "".
