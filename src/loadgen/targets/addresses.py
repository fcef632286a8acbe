"""Addresses and headers, as users type them."""

import base64
import re
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

from loadgen.errors import LoadgenError
from loadgen.plan import Endpoint, Protocol

_SCHEMES: dict[str, tuple[Protocol, bool]] = {
    "http": ("http", False),
    "https": ("http", True),
    "grpc": ("grpc", False),
    "grpcs": ("grpc", True),
}
_FRAMING_HEADERS = ("content-length", "transfer-encoding", "connection", "te", "inference-header-content-length")


def parse_headers(texts: Iterable[str], protocol: Protocol, flag: str = "-H") -> dict[str, str]:
    """No message here quotes what was given, since any part of it may be a secret."""
    headers = {}
    for number, text in enumerate(texts, 1):
        name, colon, value = (part.strip() for part in text.partition(":"))
        name = name.lower()
        if not colon or not re.fullmatch(r"[-_.0-9a-z]+" if protocol == "grpc" else r"[-!#$%&'*+.^_`|~0-9a-z]+", name):
            raise LoadgenError(f"header {number} ({flag}) is not in the form NAME:VALUE, with a plain name.")
        if not re.fullmatch(r"[ -~]*", value):
            raise LoadgenError(f"the value of header '{name}' holds a line break or another character outside ASCII.")
        if name in _FRAMING_HEADERS or (protocol == "grpc" and (name == "content-type" or name.endswith("-bin"))):
            raise LoadgenError(f"the header '{name}' is part of the protocol, and cannot be set with {flag}.")
        headers[name] = value
    return headers


@dataclass(frozen=True)
class Url:
    protocol: Protocol | None
    secure: bool
    host: str
    port: int | None
    path: str
    authorization: str | None

    def endpoint(self, protocol: Protocol, secure: bool, default_port: int | None = None) -> Endpoint:
        default_port = default_port or (8001 if protocol == "grpc" else 8000)
        usual = 443 if self.secure else 80 if self.protocol == "http" else default_port
        return Endpoint(self.host, self.port or usual, self.secure or secure, self.path)


def parse_urls(flag: str, texts: str) -> list[Url]:
    parts = texts.split(",")
    if "@" in texts and not all("@" in part for part in parts):  # The comma may be a password's.
        raise _bad_login(flag)
    return [parse_url(flag, part) for part in parts]


def _bad_login(flag: str) -> LoadgenError:
    return LoadgenError(
        f"{flag} is not an address of the form https://USER:PASSWORD@HOST:PORT.\n"
        "Percent-encode any of , / ? # in a password, and give several addresses the same credentials."
    )


def parse_url(flag: str, text: str) -> Url:
    text = text.strip()
    try:
        parts = urlsplit(text if "://" in text else f"//{text}")
        host, port = parts.hostname or "", parts.port
        if not re.fullmatch(r"[-\w.:%]+", host) or port == 0 or parts.query or parts.fragment:
            raise ValueError
        if "@" in parts.path:  # A password with a slash in it would pass for a port and a prefix.
            raise ValueError
        host = host.encode("idna").decode()
        protocol, secure = _SCHEMES[parts.scheme] if parts.scheme else (None, False)
    except (ValueError, KeyError):
        if "@" in text:
            raise _bad_login(flag) from None
        shown = "" if re.search(r"[?\s]", text) else f" {text!r}"  # The text may hold a token or a header.
        raise LoadgenError(
            f"{flag}{shown} is not an address.\n"
            "Give host:port, [::1]:8001, http://host:8000, https://host/prefix, grpc://host:8001 or grpcs://host."
        ) from None
    authorization = None
    if parts.username is not None:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        authorization = f"Basic {base64.b64encode(login.encode()).decode()}"
    return Url(protocol, secure, host, port, quote(parts.path.rstrip("/"), safe="/%:@"), authorization)
