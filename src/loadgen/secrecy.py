"""Keeps header values out of text that is shown or saved, even where a server has echoed them."""

import base64
import html
import json
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import quote

HIDDEN = "(hidden)"

_SHORTEST = 6  # A shorter value would match by chance, and mangle the message.
_TELLTALE = 12  # This much of a secret's start is taken for one that was cut short.


def without_secrets(text: str, headers: Mapping[str, str]) -> str:
    secrets = {part for value in headers.values() for part in (value, *value.split()[1:])}
    scheme, _, login = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            login = base64.b64decode(login).decode()
            secrets |= {login, login.partition(":")[2]}
    forms = {form for each in secrets for form in (each, json.dumps(each)[1:-1], html.escape(each), quote(each, ""))}
    longest_first = sorted((form for form in forms if len(form) >= _SHORTEST), key=len, reverse=True)
    for secret in longest_first:
        text = text.replace(secret, HIDDEN)
    for secret in longest_first:
        head, *rests = text.split(secret[:_TELLTALE])
        text = HIDDEN.join([head, *(_past_shared_start(rest, secret[_TELLTALE:]) for rest in rests)])
    return text


def _past_shared_start(text: str, other: str) -> str:
    return text[next((at for at, one in enumerate(text) if one != other[at : at + 1]), len(text)) :]
