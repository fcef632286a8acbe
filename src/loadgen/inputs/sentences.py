"""Reads a .txt or .jsonl file with a sentence on each line, for a model with one string input."""

import json
import re
import reprlib
from contextlib import suppress
from pathlib import Path

from loadgen.errors import LoadgenError
from loadgen.inputs.signature import Signature

_FIELDS = ("text", "sentence", "prompt", "query", "input")
# How a JSON file of steps starts. It is read as one under these names too.
_STEPS = {".txt": re.compile(r'\s*\{\s*"'), ".jsonl": re.compile(r'\s*\{\s*"(validation_)?data"\s*:\s*\[')}


def holds_sentences(path: Path) -> bool:
    with suppress(OSError):  # The reader of JSON says why a file cannot be read.
        if (steps := _STEPS.get(path.suffix.lower())) and path.is_file():
            with path.open("rb") as file:
                start = file.read(4096)
            return not steps.match(start.decode(json.detect_encoding(start), "replace"))
    return False


def read_sentences(path: Path, data: bytes, signature: Signature) -> list[tuple[int, dict[str, str]]]:
    """The number of each line that is not blank, and its inputs."""
    name = _string_input(path, signature)
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LoadgenError(f"{path}, line {line} is not UTF-8.\nSave the file as UTF-8.") from None
    if "\0" in text:
        raise LoadgenError(f"{path} holds NUL bytes, as UTF-16 and binary files do.\nSave the file as UTF-8.")
    # str.splitlines would also cut a sentence at a form feed or a Unicode line separator.
    lines = [(number, line) for number, line in enumerate(re.split(r"\r*\n|\r", text), 1) if line.strip()]
    if not lines:
        raise LoadgenError(f"{path} has no sentences.\nGive one on each line.")
    if path.suffix.lower() == ".jsonl":
        lines = [(number, _sentence(f"{path}, line {number}", line, name, signature)) for number, line in lines]
    return [(number, {name: line}) for number, line in lines]


def _string_input(path: Path, signature: Signature) -> str:
    specs = [spec for spec in signature.inputs if not spec.optional] or signature.inputs
    if len(specs) != 1 or specs[0].datatype != "BYTES":
        takes = ", ".join(f"{spec.name!r} ({spec.datatype})" for spec in specs) or "no inputs"
        raise LoadgenError(
            f"{path} gives sentences, which need a model with one BYTES input, but {signature.name!r} takes {takes}.\n"
            "Give its tensors in a JSON or .npz file, or measure an ensemble that starts with the tokenizer."
        )
    return specs[0].name


def _sentence(origin: str, line: str, name: str, signature: Signature) -> str:
    """The string that a line of JSON is, or that it holds."""
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        why = getattr(error, "msg", "it is too large")
        raise LoadgenError(f"{origin} is not JSON: {why}.\nGive one value a line, or name plain text .txt.") from None
    if isinstance(value, dict):
        if others := [spec.name for spec in signature.inputs if spec.name in value and spec.name != name]:
            raise LoadgenError(f"{origin} also gives input {others[0]!r}.\nGive several inputs in a JSON file.")
        fields = [name] if name in value else [key for key in value if key.lower() in (name.lower(), *_FIELDS)]
        if len(fields) != 1:
            raise LoadgenError(
                f"{origin} has the fields {reprlib.repr(list(value))}, so its sentence is not clear.\n"
                f"Name the sentence's field {name!r}."
            )
        value = value[fields[0]]
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if not isinstance(value, str):
        raise LoadgenError(f'{origin} gives {reprlib.repr(value)}.\nGive a string, or {{"text": "a sentence"}}.')
    return value
