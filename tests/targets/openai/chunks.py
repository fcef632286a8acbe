"""The events of an OpenAI stream, as a server writes them."""

import json


def event(document):
    return b"data: %b\n\n" % json.dumps(document, ensure_ascii=False).encode()


def delta(finish=None, index=0, **fields):
    return event({"choices": [{"index": index, "delta": fields, "finish_reason": finish}]})


def usage(prompt, output):
    return event({"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": output}})


ROLE, WORD, STOP, DONE = delta(role="assistant", content=""), delta(content="é😀"), delta("stop"), b"data: [DONE]\n\n"
GOOD = [ROLE, WORD, WORD, STOP, usage(7, 3), DONE]
