import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadgen.errors import LoadgenError
from loadgen.inputs import limits
from loadgen.plan import Data, Load, Plan, Service, Transport
from loadgen.targets.openai.prompts import build_prompts, random_prompt


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "in.jsonl"

    def build(text=None, streaming=False, mode="concurrency", **service):
        if text is not None:
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        data, transport = Data(files=() if text is None else (str(path),)), Transport(streaming=streaming)
        plan = Plan("m", data=data, transport=transport, load=Load(mode), service=Service("openai", **service))
        workload, streamed = build_prompts(plan)
        return [json.loads(request.inputs[0].data[4:]) for request in workload.requests], workload, streamed

    return build


def chat(text, **more):
    return {"model": "m", "messages": [{"role": "user", "content": text}], **more}


def lines(*values):
    return "\n".join(map(json.dumps, values))


@given(st.lists(st.text(min_size=1), min_size=1, max_size=4), st.sampled_from(["\n", "\r\n", "\n \n"]), st.booleans())
def test_prompts_survive_however_the_file_is_saved(build, prompts, end, marked):
    text = "\ufeff" * marked + "".join(json.dumps(each, ensure_ascii=False) + end for each in prompts)
    assert build(text)[0] == [chat(prompt) for prompt in prompts]


@pytest.mark.parametrize(
    "value",
    ["hi", ["hi"], {"prompt": "hi"}, {"text": "hi"}, chat("hi"), {"data": [{"payload": [chat("hi")]}]}],
)
def test_every_form_of_a_request_gives_the_same_body(build, value):
    assert build(json.dumps(value, indent=2))[0] == [chat("hi")]


def test_a_prompt_goes_where_its_endpoint_wants_it(build):
    assert build('"hi"', path="v1/completions")[0] == [{"model": "m", "prompt": "hi"}]
    bodies, _, streamed = build('"hi"', path="x/embeddings?v=1", streaming=True, output_tokens=5)
    assert (bodies, streamed) == ([{"model": "m", "input": "hi"}], False)


def test_a_stream_asks_for_usage_unless_the_body_says_otherwise(build):
    usage, none = ({"stream": True, "stream_options": {"include_usage": each}} for each in (True, False))
    assert build(lines(chat("a", stream=False)), streaming=True)[::2] == ([chat("a", **usage)], True)
    bodies, _, streamed = build(lines(chat("a", stream=True), chat("b", **none)))
    assert (bodies, streamed) == ([chat("a", **usage), chat("b", **none)], True)


def test_output_tokens_replace_the_limit_of_a_body(build):
    bodies, *_ = build(lines(chat("a", max_tokens=1), chat("b", max_completion_tokens=1)), output_tokens=9)
    assert bodies == [chat("a", max_tokens=9, ignore_eos=True), chat("b", max_completion_tokens=9, ignore_eos=True)]


def test_turns_are_grouped_by_session_with_no_rest_after_the_last(build):
    turns = [("a1", "a", 10), ("b1", "b", 20), ("a2", "a", 30)]
    steps = [{"payload": [chat(text)], "session_id": [session], "delay": [ms]} for text, session, ms in turns]
    bodies, workload, _ = build(json.dumps({"data": steps}), sessions=True)
    assert bodies == [chat("a1"), chat("a2"), chat("b1")]
    assert workload.streams == (range(2), range(2, 3))
    assert [request.pause_ms for request in workload.requests] == [10, 0, 0]


def test_a_schedule_is_in_the_order_of_its_times(build):
    bodies, workload, _ = build(lines(chat("b", timestamp=[9]), chat("a", timestamp=0.5)), mode="schedule")
    assert (bodies, [request.at_ms for request in workload.requests]) == ([chat("a"), chat("b")], [0.5, 9])


def test_what_has_no_effect_is_named(build):
    _, workload, _ = build(lines(chat("a", model="other", delay=5, timestamp=1)), prompt_tokens=9)
    assert workload.requests[0].pause_ms == 0
    for warning, word in zip(workload.warnings, ["--prompt-tokens", "'other'", '"delay"', '"timestamp"'], strict=True):
        assert word in warning
    assert build()[1].warnings == ()
    assert "may repeat" in build(prompt_tokens=2)[1].warnings[0]


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (" \n", {}, "holds no requests"),
        ('"a"\n\nplain text', {}, "line 3 column 1"),
        ('"a"'.encode("utf-16"), {}, "is not UTF-8"),
        ('"a"\n\n7', {}, "line 3 is 7"),
        ('"a"\n["b", "c"]', {}, "line 2 is ['b', 'c']"),
        ('""', {}, "expected some text"),
        ('{"question": "a"}', {}, "has no \"messages\", which v1/chat/completions needs, but ['question']"),
        ('{"messages": "a"}', {}, "expected a list of messages"),
        ('{"data": 1}', {}, "which is no list"),
        ('{"data": [{"payload": [{}, {}]}]}', {}, "expected one request body"),
        ('{"prompt": "a", "prompt": "b"}', {}, "twice"),
        ('{"prompt": "a", "Stream": true}', {}, 'write "stream"'),
        ('{"prompt": "a", "stream": "true"}', {}, "true or false"),
        ('{"prompt": "a", "top_p": NaN}', {}, "cannot be sent as JSON"),
        ('"\\ud83d"', {}, "cannot be sent as JSON"),
        ('{"prompt": "a", "delay": -1}', {}, "expected milliseconds"),
        pytest.param("[" * 100_000, {}, "nests too deeply", id="deep"),
        ('"a"\n{"prompt": "b", "stream": true}', {}, 'has "stream": true'),
        ('"a"', {"sessions": True}, 'has no "session_id"'),
        ('"a"', {"mode": "schedule"}, 'has no "timestamp"'),
        (None, {"sessions": True, "path": "v1/completions"}, "holds chats"),
        (None, {"path": "v1/chat"}, "cannot be generated"),
    ],
)
def test_bad_input_is_refused_with_its_cause(build, text, options, words):
    with pytest.raises(LoadgenError, match=re.escape(words)):
        build(text, **options)


@pytest.mark.parametrize("limit", ["STEPS", "FILE_BYTES", "JSON_VALUES"])
def test_a_file_past_a_limit_is_refused(build, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(LoadgenError, match="over the limit of 2 "):
        build(lines(*[chat("a")] * 3))


def test_generated_prompts_differ_within_their_first_words():
    prompts = [random_prompt(30).decode().split(" ") for _ in range(5000)]
    assert {len(words) for words in prompts} == {30}
    assert len({tuple(words[:6]) for words in prompts}) == 5000
    assert len({word for words in prompts for word in words}) == 256
