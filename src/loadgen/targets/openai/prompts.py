"""Request bodies for a language model, from files or with generated prompts. See docs/language-models.md."""

import json
import os
import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from loadgen.errors import LoadgenError
from loadgen.inputs import limits
from loadgen.inputs.files import read_bytes, without_repeats
from loadgen.inputs.workload import Request, Tensor, Workload
from loadgen.plan import Plan, Service
from loadgen.secrecy import url_without_secrets
from loadgen.targets.openai import PROMPT_FIELDS

PLACEHOLDER = "(generated)"  # Ends the text of a generated body, until the sender puts a new prompt there.

_PROMPT_KEYS = ("prompt", "text", "input")
_KEYS = {*_PROMPT_KEYS, "messages", "model", "stream", "max_tokens", "payload", "session_id", "delay", "timestamp"}
_FORM = 'Expected "a prompt", {"prompt": "..."} or a request body on each line, or {"data": [{"payload": [BODY]}]}.'
_TURNS, _MOST_TOKENS = 4, 128  # A generated chat of this size, at the default prompt, fits 2,048 tokens.
_UNIQUE_TOKENS = 5
_VALUE = re.compile(r"\S")

# Words common enough to be one token each, with the space. Their equal length lets a random byte pick one in one step.
_WORDS = np.frombuffer(
    b" able acid area army away baby back ball band bank base bear beat bell best bird blue boat body bone book born"
    b" both busy call calm camp card care case cash cell city club coal code cold come cook cool copy core cost crop"
    b" dark data date deal deep desk diet door down draw drop dust duty each earn east easy edge even ever face fact"
    b" fair fall farm fast fear feed feel file fill film find fine fire firm fish five flat flow food foot form four"
    b" free from fuel full fund gain game gift girl give goal gold good grow hair half hall hand hard have head hear"
    b" heat help here high hill hold hole home hope host hour huge idea into iron item join jump just keep kind king"
    b" know lack lake land last late lead leaf left less life lift like line link list live load long look loss love"
    b" main make many mark mass meal mean meet milk mind more most move much must name near neck need news next nice"
    b" nose note once only open over page pair park part pass past path pick plan play pool poor port post pull push"
    b" race rain rare rate read real rest rice rich ride ring rise risk road rock role roof room root rule safe salt"
    b" same sand save seat seed sell send ship shop show side sign site size skin slow snow soft soil song soon star"
    b" stay step take talk task team tell test time town tree turn wall warm",
    "S5",
)


def random_prompt(tokens: int) -> bytes:
    """A new prompt. It ignores the plan's seed, since the server's cache remembers other workers and earlier runs."""
    return _WORDS.take(np.frombuffer(os.urandom(tokens), np.uint8)).tobytes()[1:]


def text_tensor(name: str, text: bytes) -> Tensor:
    return Tensor(name, "BYTES", (1,), (len(text).to_bytes(4, "little") + text,))


def prompt_field(service: Service) -> str | None:
    """Where this endpoint's bodies hold their text. None for any other endpoint, whose bodies are posted unchanged."""
    path = service.path.partition("?")[0]
    if "://" in path:  # It is not quoted, since it may hold credentials.
        raise LoadgenError("--endpoint takes a path, not a URL.\nGive the address with -u, and the rest here.")
    return next((field for ending, field in PROMPT_FIELDS.items() if path.endswith(ending)), None)


@dataclass(frozen=True, slots=True)
class _Entry:
    request: Request
    model: str
    streamed: bool
    session: str | None


def build_prompts(plan: Plan) -> tuple[Workload, bool]:
    """The requests, and whether their replies are streamed."""
    service, files, field = plan.service, plan.data.files, prompt_field(plan.service)
    if service.sessions and field != "messages":
        raise LoadgenError(
            f"--session-concurrency holds chats, which {url_without_secrets(service.path)} does not.\n"
            "Leave out --endpoint."
        )
    if files:
        entries = [_entry(origin, value, plan, field) for name in files for origin, value in _read(Path(name))]
    elif field is None:
        raise LoadgenError(
            f"requests for --endpoint {url_without_secrets(service.path)!r} cannot be generated.\n"
            "Give their bodies with --input-data, or use v1/chat/completions, v1/completions or v1/embeddings."
        )
    else:
        body = {"prompt": PLACEHOLDER} | ({} if field == "input" else {"max_tokens": _MOST_TOKENS})
        entries = [_entry("", body | {"session_id": 0}, plan, field)] * (_TURNS if service.sessions else 1)
    if odd := next((entry for entry in entries if entry.streamed != entries[0].streamed), None):
        raise LoadgenError(
            f'only one of {entries[0].request.origin} and {odd.request.origin} has "stream": true.\n'
            "Make them agree, or stream all with --streaming."
        )
    groups = _chats(entries) if service.sessions else [[replace(entry.request, pause_ms=0) for entry in entries]]
    if plan.load.mode == "schedule":
        if untimed := next((request for request in groups[0] if request.at_ms is None), None):
            raise LoadgenError(
                f'{untimed.origin} has no "timestamp", which --fixed-schedule needs.\n'
                'Give each request its milliseconds from the start: "timestamp": 250'
            )
        groups[0].sort(key=lambda request: request.at_ms or 0)
    requests = tuple(request for group in groups for request in group)
    streams = tuple(range(*ends) for ends in pairwise([0, *accumulate(map(len, groups))]))
    warnings = tuple(_warnings(plan, field, entries))
    return Workload(requests, streams, len(groups[0]) if files else None, warnings), entries[0].streamed


def _chats(entries: list[_Entry]) -> list[list[Request]]:
    chats: dict[str, list[Request]] = {}
    for entry in entries:
        if entry.session is None:
            raise LoadgenError(
                f'{entry.request.origin} has no "session_id", which --session-concurrency needs.\n'
                "Give the turns of each chat the same one."
            )
        chats.setdefault(entry.session, []).append(entry.request)
    return [[*turns[:-1], replace(turns[-1], pause_ms=0)] for turns in chats.values()]  # No turn follows the last.


def _warnings(plan: Plan, field: str | None, entries: list[_Entry]) -> Iterator[str]:
    service, files = plan.service, plan.data.files
    if field == "input" and (plan.transport.streaming or service.output_tokens):
        yield "--streaming and --output-tokens have no effect on embeddings"
    if field is None and service.output_tokens:
        yield "--output-tokens has no effect on this endpoint, whose bodies are posted as they are"
    if files and service.prompt_tokens != Service.prompt_tokens:
        yield "--prompt-tokens has no effect with prompts from a file"
    if not files and service.prompt_tokens < _UNIQUE_TOKENS:
        yield f"prompts of fewer than {_UNIQUE_TOKENS} tokens may repeat, and be answered from a cache"
    if plan.data.generated == "zero":
        yield "--input-data zero has no effect with an OpenAI endpoint"
    if other := next((entry for entry in entries if entry.model != plan.model), None):
        yield f"{other.request.origin} names the model {reprlib.repr(other.model)}, which is sent in place of -m"
    if files and not service.sessions and any(each.session is not None or each.request.pause_ms for each in entries):
        yield '"session_id" and "delay" have no effect without --session-concurrency'
    if plan.load.mode != "schedule" and any(entry.request.at_ms is not None for entry in entries):
        yield '"timestamp" has no effect without --fixed-schedule'


def _read(path: Path) -> list[tuple[str, Any]]:
    """Each request that the file holds, and where it is."""
    found = [(f"{path}, line {line}", value) for line, value in islice(_json_values(path), limits.STEPS + 1)]
    if len(found) == 1 and (isinstance(whole := found[0][1], list) or (isinstance(whole, dict) and "data" in whole)):
        steps = whole if isinstance(whole, list) else whole["data"]
        if not isinstance(steps, list):
            raise LoadgenError(f'{path}: "data" is {reprlib.repr(steps)}, which is no list.\n{_FORM}')
        found = [(f"{path}, step {number}", step) for number, step in enumerate(steps[: limits.STEPS + 1], 1)]
    if len(found) > limits.STEPS:
        raise LoadgenError(f"{path} is over the limit of {limits.STEPS:,} requests. Give fewer.")
    if not found:
        raise LoadgenError(f"{path} holds no requests.\n{_FORM}")
    return found


def _json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Each top-level value with the line that it starts on. JSON Lines has many, and a JSON file one."""
    try:
        text = read_bytes(path, limits.FILE_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise LoadgenError(f"{path} is not UTF-8 text. Save it with that encoding.") from None
    if len(text) > limits.JSON_VALUES and sum(map(text.count, ",[{")) > limits.JSON_VALUES:
        raise LoadgenError(f"{path} is over the limit of {limits.JSON_VALUES:,} values. Give fewer requests.")
    decode, line, start, end = json.JSONDecoder(object_pairs_hook=without_repeats).raw_decode, 1, 0, 0
    while found := _VALUE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decode(text, start)
        except RecursionError:
            raise LoadgenError(f"{path}, line {line} nests too deeply to be a request.") from None
        except ValueError as error:
            raise LoadgenError(f"{path} is not valid JSON from line {line} on: {error}.\n{_FORM}") from None
        yield line, value


def _entry(origin: str, value: Any, plan: Plan, field: str | None) -> _Entry:
    step = {"prompt": value} if isinstance(value, str) and field else value
    if not isinstance(step, dict):
        raise LoadgenError(f"{origin} is {reprlib.repr(value)}.\n{_FORM}")
    at_ms, pause_ms = (_milliseconds(origin, key, step.pop(key, None)) for key in ("timestamp", "delay"))
    session = _only(step.pop("session_id", None))
    body: Any = _only(step.get("payload", step))
    if not isinstance(body, dict if field else dict | list):
        raise LoadgenError(f'{origin}: "payload" is {reprlib.repr(body)}, expected one request body.\n{_FORM}')
    if field is None:
        model, streamed = plan.model, plan.transport.streaming or (isinstance(body, dict) and body.get("stream"))
    else:
        if odd := next((key for key in (*step, *body) if key not in _KEYS and key.strip().lower() in _KEYS), None):
            raise LoadgenError(f'{origin} has the key {reprlib.repr(odd)}: write "{odd.strip().lower()}".')
        body = _complete(origin, body, plan, field)
        model, streamed = str(body["model"]), body.get("stream")
    try:
        text = json.dumps(body, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except (ValueError, RecursionError) as error:
        raise LoadgenError(f"{origin or '-m'} cannot be sent as JSON: {error}.") from None
    request = Request((text_tensor("payload", text),), origin=origin, at_ms=at_ms, pause_ms=pause_ms or 0)
    return _Entry(request, model, bool(streamed), None if session is None else str(session))


def _only(value: Any) -> Any:
    """Unwraps a list of one value, which is how perf_analyzer's files give each value."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _milliseconds(origin: str, key: str, given: Any) -> float | None:
    if (time := _only(given)) is None:
        return None
    if type(time) not in (int, float) or not 0 <= time <= limits.TIMESTAMP_MS:
        raise LoadgenError(
            f'{origin}: "{key}" is {reprlib.repr(given)}, expected milliseconds from 0 to {limits.TIMESTAMP_MS:,}.'
        )
    return float(time)


def _complete(origin: str, given: dict[str, Any], plan: Plan, field: str) -> dict[str, Any]:
    """The body with what the flags add, and with its text last."""
    body = {"model": plan.model} | given
    key = next((key for key in (field, *_PROMPT_KEYS) if key in body), None)
    if key is None:
        raise LoadgenError(
            f'{origin} has no "{field}", which {url_without_secrets(plan.service.path)} needs, '
            f"but {reprlib.repr(list(given))}.\n{_FORM}"
        )
    text = body.pop(key)
    kinds = list if key == "messages" else str if field == "messages" else (str, list)
    if not text or not isinstance(text, kinds):
        expected = "a list of messages" if key == "messages" else "some text"
        raise LoadgenError(f'{origin}: "{key}" is {reprlib.repr(text)}, expected {expected}.')
    if field == "input":
        body.pop("stream", None)
        return body | {field: text}
    if tokens := plan.service.output_tokens:
        body["max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"] = tokens
        body.setdefault("ignore_eos", True)
    if plan.transport.streaming:
        body["stream"] = True
    options = body.get("stream_options") or {}
    if not isinstance(body.get("stream"), bool | None) or not isinstance(options, dict):
        raise LoadgenError(f'{origin}: "stream" must be true or false, with no quotes, and "stream_options" an object.')
    if body.get("stream"):
        body["stream_options"] = {"include_usage": True} | options
    return body | {field: [{"role": "user", "content": text}] if field == "messages" != key else text}
