"""Keeps secrets out of text that is shown or saved, even where a server has echoed them.

A secret is a header's value, or the credentials or the query of a URL, and also each part of those, such as one cookie.
"""

import base64
import html
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote, quote_plus, unquote, unquote_plus

HIDDEN = "(hidden)"

_SHORTEST = 6  # A shorter value would match by chance, and mangle the message.
_PREFIX = 12  # This much of a secret's start is taken for a secret that was cut short.
_CREDENTIALS = re.compile(r"([^/,]*)@")


def url_without_secrets(url: str) -> str:
    """For a URL, a path, or several addresses with commas between them."""
    start, mark, _ = url.partition("?")
    return _CREDENTIALS.sub(f"{HIDDEN}@", start) + (mark and mark + HIDDEN)


def without_secrets(text: str, headers: Mapping[str, str], urls: Iterable[str] = ()) -> str:
    longest_first = _spellings(tuple(headers.values()), tuple(urls))
    for secret in longest_first:
        text = text.replace(secret, HIDDEN)
    for secret in longest_first:
        head, *rests = text.split(secret[:_PREFIX])
        text = HIDDEN.join([head, *(_past_shared_start(rest, secret[_PREFIX:]) for rest in rests)])
    return text


@lru_cache(16)
def _spellings(header_values: tuple[str, ...], urls: tuple[str, ...]) -> list[str]:
    """Each secret in every form that a server is likely to echo it in, the longest first."""
    secrets = {part for value in header_values for part in _header_parts(value)}
    secrets |= {part for url in urls for part in _url_parts(url)}
    secrets |= {decode(secret) for secret in secrets for decode in (unquote, unquote_plus)}
    spellings = set()
    for secret in secrets:
        in_json = json.dumps(secret)[1:-1]
        spellings |= {secret, in_json, in_json.replace("/", "\\/"), html.escape(secret)}
        raw = secret.encode(errors="surrogateescape")
        spellings |= {quote(raw, ""), quote(raw, "/?=&%:@"), quote_plus(raw)}
    return sorted((each for each in spellings if len(each) >= _SHORTEST), key=len, reverse=True)


def _header_parts(value: str) -> Iterator[str]:
    yield value
    scheme, *words = value.split() or [""]
    yield from words
    yield from _values(value, ";,")
    if scheme.lower() == "basic" and words:
        with suppress(ValueError):
            login = base64.b64decode(words[0]).decode()
            yield from (login, login.partition(":")[2])


def _url_parts(url: str) -> Iterator[str]:
    start, _, query = url.partition("?")
    for login in _CREDENTIALS.findall(start):
        yield from (login, login.partition(":")[2])
    yield query
    yield from _values(query, "&;")


def _values(text: str, separators: str) -> Iterator[str]:
    """The values in a list such as `a=1; b="2"`. An item with no name is a value as a whole."""
    for item in re.split(f"[{separators}]", text):
        value = item.partition("=")[2]
        yield (value if value.strip("= ") else item).strip(' "')


def _past_shared_start(text: str, other: str) -> str:
    return text[next((at for at, one in enumerate(text) if one != other[at : at + 1]), len(text)) :]
