"""Finds the steps in what --input-data names: JSON files, folders, and numpy's files."""

import json
import reprlib
import zipfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from loadgen.errors import LoadgenError
from loadgen.inputs import limits
from loadgen.inputs.signature import Signature
from loadgen.inputs.tensors import Array
from loadgen.inputs.values import Spelt

NUMPY = (".npy", ".npz")
CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")  # Left by file managers, as are names that start with a dot.
FORM = 'Expected {"data": [step, ...]} or {"data": [[step, ...], ...]}, where a step is {"INPUT": [values]}.'


@dataclass(slots=True)
class Written:
    """A step as its file has it. Tensors are JSON values, arrays, or the bytes of a folder's file."""

    source: str
    number: int
    inputs: dict[str, Any]
    expected: dict[str, Any] = field(default_factory=dict)

    @property
    def origin(self) -> str:
        return f"{self.source}, step {self.number}"


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        size = path.stat().st_size
        if size <= limit:
            with path.open("rb") as file:
                data = file.read((size or limit) + 1)  # A pipe has no size.
            if len(data) <= limit:
                return data
    except OSError as error:
        raise LoadgenError(f"cannot read {path}: {error.strerror}.") from None
    raise LoadgenError(f"{path} is over the limit of {limit:,} bytes. Give a smaller file.")


def read_streams(files: Sequence[str], signature: Signature, warnings: list[str]) -> tuple[list[list[Written]], bool]:
    """The streams, and whether the files nest them. Files that do not are joined into one."""
    nested: list[list[Written]] = []
    flat: list[Written] = []
    loose: list[Written] = []  # Of numpy's files in a row. Those for different tensors make up one step.
    for path in map(Path, files):
        if path.suffix.lower() in NUMPY and not path.is_dir():
            arrays = _read_arrays(path, signature, alone=True)
            if loose and not arrays.keys() & {*loose[-1].inputs, *loose[-1].expected}:
                loose[-1].source += f" and {path}"
            else:
                loose.append(Written(str(path), 1, {}))
            _add(loose[-1], arrays, signature)
            continue
        flat += [row for step in loose for row in _rows(step, signature)]
        loose = []
        if path.is_dir():
            flat += _rows(_read_folder(path, signature), signature)
        else:
            _read_json(path, flat, nested, warnings)
    flat += [row for step in loose for row in _rows(step, signature)]
    if flat and nested:
        raise LoadgenError(
            f"{flat[0].origin} is in a flat list of steps, but {nested[0][0].source} is nested.\n"
            "Give all the data in one of the two forms."
        )
    _check_steps(len(flat) + sum(map(len, nested)), "--input-data")
    return nested or [flat], bool(nested)


def _check_steps(count: int, source: str) -> None:
    if count > limits.STEPS:
        raise LoadgenError(f"{source} has {count:,} steps, over the limit of {limits.STEPS:,}. Give fewer.")


def _read_json(path: Path, flat: list[Written], nested: list[list[Written]], warnings: list[str]) -> None:
    document = _parse_json(path)
    if not isinstance(document, dict) or "data" not in document:
        raise LoadgenError(f'{path} has no "data" at its top.\n{FORM}')
    if unknown := [key for key in document if key not in ("data", "validation_data")]:
        warnings.append(f'{path}: {reprlib.repr(unknown)} is ignored. Only "data" and "validation_data" are read.')
    pairs = _pair(str(path), document["data"], document.get("validation_data"))
    if isinstance(pairs[0][0], list):
        sources = (f"{path}, stream {number}" for number in range(1, len(pairs) + 1))
        nested += [_steps(source, _pair(source, *pair)) for source, pair in zip(sources, pairs, strict=True)]
    else:
        flat += _steps(str(path), pairs)


def _parse_json(path: Path) -> Any:
    text = read_bytes(path, limits.FILE_BYTES)
    if len(text) > limits.JSON_VALUES and sum(map(text.count, b",[{")) > limits.JSON_VALUES:
        raise LoadgenError(f'{path} is over the limit of {limits.JSON_VALUES:,} values. Use "b64" or .npy files.')
    try:
        return json.loads(text, parse_constant=Spelt, object_pairs_hook=without_repeats)
    except RecursionError:
        raise LoadgenError(f"{path} nests deeper than the limit of {limits.DIMENSIONS} lists in a tensor.") from None
    except ValueError as error:
        raise LoadgenError(
            f"{path} is not valid JSON: {error}.\n--input-data takes a JSON file, a .npy or .npz file, or a folder."
        ) from None


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"one object has the key {reprlib.repr(key)} twice")
    return members


def _pair(source: str, data: Any, validation: Any) -> list[tuple[Any, Any]]:
    if not isinstance(data, list) or not data:
        raise LoadgenError(f"{source} has no list of steps, but {reprlib.repr(data)}.\n{FORM}")
    _check_steps(len(data), source)
    if validation is None:
        validation = [None] * len(data)
    if not isinstance(validation, list) or len(validation) != len(data):
        found = f"has {len(validation):,}" if isinstance(validation, list) else "is no list"
        raise LoadgenError(f'{source}: "data" has {len(data):,} entries, but "validation_data" {found}. Match them.')
    return list(zip(data, validation, strict=True))


def _steps(source: str, pairs: list[tuple[Any, Any]]) -> list[Written]:
    steps = [Written(source, number, data, {} if v is None else v) for number, (data, v) in enumerate(pairs, 1)]
    for step in steps:
        for key, part in (("data", step.inputs), ("validation_data", step.expected)):
            if not isinstance(part, dict):
                raise LoadgenError(f'{step.origin} of "{key}" is {reprlib.repr(part)}.\n{FORM}')
    return steps


def _read_folder(folder: Path, signature: Signature) -> Written:
    step = Written(str(folder), 1, {})
    names = {spec.name for spec in (*signature.inputs, *signature.outputs)}
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise LoadgenError(f"cannot read {folder}: {error.strerror}.") from None
    for path in paths:
        if path.name in names:
            _add(step, {path.name: read_bytes(path, limits.FILE_BYTES)}, signature)
        elif path.name.startswith(".") or path.name.lower() in CLUTTER:
            continue
        elif path.suffix.lower() in NUMPY:
            _add(step, _read_arrays(path, signature, alone=False), signature)
        else:
            raise LoadgenError(
                f"{path} is not named after an input or output of model {signature.name!r}.\n"
                f"Remove it, or name it one of {sorted(names)}, with no extension but .npy for an array."
            )
    return step


def _add(step: Written, tensors: dict[str, Any], signature: Signature) -> None:
    outputs = {spec.name for spec in signature.outputs} - {spec.name for spec in signature.inputs}
    for name, tensor in tensors.items():
        part = step.expected if name in outputs else step.inputs
        if name in part:
            raise LoadgenError(f"{step.source} has two files that give {name!r}. Keep one.")
        part[name] = tensor


def _read_arrays(path: Path, signature: Signature, alone: bool) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            arrays = (
                _unzip(file) if path.suffix.lower() == ".npz" else {"arr_0": _read_array(file, path.stat().st_size)}
            )
    except OSError as error:
        raise LoadgenError(f"cannot read {path}: {error.strerror or error}.") from None
    except Exception as error:  # numpy's header parser and each of zipfile's codecs raise kinds of their own.
        raise LoadgenError(
            f"cannot read {path} as numpy arrays: {error}.\n"
            "Save numbers or strings with numpy.save or numpy.savez. Arrays of objects are never unpickled."
        ) from None
    if list(arrays) != ["arr_0"]:  # What numpy.savez calls an array that has no name.
        return arrays
    required = [spec.name for spec in signature.inputs if not spec.optional]
    named = any(spec.name == path.stem for spec in (*signature.inputs, *signature.outputs))
    return {required[0] if alone and not named and len(required) == 1 else path.stem: arrays["arr_0"]}


def _unzip(file: IO[bytes]) -> dict[str, Array]:
    with zipfile.ZipFile(file) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()))
        return {
            member.filename.removesuffix(".npy"): _read_array(archive.open(member), member.file_size)
            for member in archive.infolist()
        }


def _read_array(file: IO[bytes], size: int) -> Array:
    _check_size(size)
    return np.lib.format.read_array(file, allow_pickle=False)


def _check_size(size: int) -> None:
    if size > limits.FILE_BYTES:
        raise ValueError(f"they take {size:,} bytes, over the limit of {limits.FILE_BYTES:,}")


def _rows(step: Written, signature: Signature) -> list[Written]:
    """Arrays that were saved with the batch dimension give a step for each row."""
    whole = {spec.name for spec in (*signature.inputs, *signature.outputs) if spec.is_shape_tensor}
    ranks = {spec.name: len(spec.shape) + 1 for spec in (*signature.inputs, *signature.outputs)}
    counts = {
        len(tensor) if isinstance(tensor, np.ndarray) and tensor.ndim == ranks.get(name) else 0
        for name, tensor in (*step.inputs.items(), *step.expected.items())
        if name not in whole
    }
    if not signature.max_batch_size or len(counts) != 1 or not (count := counts.pop()):
        return [step]
    _check_steps(count, step.source)

    def row(tensors: dict[str, Any], index: int) -> dict[str, Any]:
        return {name: tensor if name in whole else tensor[index, ...] for name, tensor in tensors.items()}

    return [Written(step.source, n + 1, row(step.inputs, n), row(step.expected, n)) for n in range(count)]
