"""The small languages inside flags: ranges, shapes, parameters, headers and addresses."""

import base64
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

from loadgen.errors import LoadgenError
from loadgen.plan import Endpoint, Parameter, Protocol

_SCHEMES: dict[str, tuple[Protocol, bool]] = {
    "http": ("http", False),
    "https": ("http", True),
    "grpc": ("grpc", False),
    "grpcs": ("grpc", True),
}
_FRAMING_HEADERS = ("content-length", "transfer-encoding", "connection", "te", "inference-header-content-length")
_OWN_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end", "binary_data_output")


def parse_range(flag: str, text: str, whole: bool, most: float) -> tuple[float, float | None, float]:
    """Start, end and step. The end is 1 when it is left out, and None for 0."""
    try:
        numbers = [float(part) for part in text.split(":")]
        start, end, step = [int(each) if whole else each for each in [*numbers, 1, 1][:3]]
    except (ValueError, OverflowError):
        numbers, start, end, step = [], 0, 0, 0
    if len(numbers) > 3 or not (start > 0 and end >= 0 and step > 0) or not math.isfinite(step):
        least = "1 or more" if whole else "above 0"
        raise LoadgenError(f"{flag} {text!r} is not a range.\nGive START, START:END or START:END:STEP, each {least}.")
    if max(start, end) > most or start < 1e-6:
        raise LoadgenError(f"{flag} {text} is out of range: the limits are {1 if whole else 1e-6:g} and {most:,.0f}.")
    return start, end or None, step


def parse_shapes(texts: Iterable[str]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts:
        name, _, sizes = text.rpartition(":")
        if not name or not re.fullmatch(r" *[0-9]{1,12}( *, *[0-9]{1,12})* *", sizes):
            example = (
                f"{name or 'INPUT'}:{','.join(re.findall('[0-9]+', sizes) if '-' not in sizes else ()) or '3,H,W'}"
            )
            raise LoadgenError(
                f"--shape {text!r} is not in the form NAME:D1,D2.\n"
                f"Give the input's name and its sizes, without brackets or the batch dimension: --shape {example}"
            )
        shapes[name] = tuple(map(int, sizes.split(",")))
    return shapes


def parse_parameters(texts: Iterable[str]) -> dict[str, Parameter]:
    parameters = {}
    for text in texts:
        name, _, rest = text.partition(":")
        value, colon, kind = rest.rpartition(":")
        try:
            if not name or not colon:
                raise ValueError("it is not in the form NAME:VALUE:TYPE")
            if name in _OWN_PARAMETERS or name.startswith("triton_"):
                raise ValueError("that name is reserved")
            parameters[name] = _parameter(value, kind.lower())
        except ValueError as error:
            raise LoadgenError(f"--request-parameter {text!r}: {error}.\nFor example: max_tokens:256:int") from None
    return parameters


def _parameter(value: str, kind: str) -> Parameter:
    if kind == "string":
        return value
    if kind == "bool":
        if value.lower() not in ("true", "false", "1", "0"):
            raise ValueError("a bool is true or false")
        return value.lower() in ("true", "1")
    if kind in ("int", "uint"):
        # Triton takes no uint64 parameter, so both travel as int64.
        if not re.fullmatch(r"[-+]?[0-9]{1,19}", value) or not -(2**63) * (kind == "int") <= int(value) < 2**63:
            raise ValueError(f"{value!r} is not a whole number that fits the type")
        return int(value)
    if kind in ("float", "double"):
        if not re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", value) or math.isinf(float(value)):
            raise ValueError(f"{value!r} is not a finite number")
        return float(value)
    raise ValueError("the type is none of bool, int, uint, float, double and string")


def parse_headers(texts: Iterable[str], protocol: Protocol) -> dict[str, str]:
    """No message here quotes what was given, since any part of it may be a secret."""
    headers = {}
    for number, text in enumerate(texts, 1):
        name, colon, value = (part.strip() for part in text.partition(":"))
        name = name.lower()
        if not colon or not re.fullmatch(r"[-_.0-9a-z]+" if protocol == "grpc" else r"[-!#$%&'*+.^_`|~0-9a-z]+", name):
            raise LoadgenError(f"header {number} (-H) is not in the form NAME:VALUE, with a plain name.")
        if not re.fullmatch(r"[ -~]*", value):
            raise LoadgenError(f"the value of header '{name}' holds a line break or another character outside ASCII.")
        if name in _FRAMING_HEADERS or (protocol == "grpc" and (name == "content-type" or name.endswith("-bin"))):
            raise LoadgenError(f"the header '{name}' is part of the protocol, and cannot be set with -H.")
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

    def endpoint(self, protocol: Protocol, secure: bool) -> Endpoint:
        usual = 443 if self.secure else 80 if self.protocol == "http" else 8001 if protocol == "grpc" else 8000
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
        shown = "" if re.search(r"[?\s]", text) else f" {text!r}"  # It may hold a token, or be a header.
        raise LoadgenError(
            f"{flag}{shown} is not an address.\n"
            "Give host:port, [::1]:8001, http://host:8000, https://host/prefix, grpc://host:8001 or grpcs://host."
        ) from None
    authorization = None
    if parts.username is not None:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        authorization = f"Basic {base64.b64encode(login.encode()).decode()}"
    return Url(protocol, secure, host, port, quote(parts.path.rstrip("/"), safe="/%:@"), authorization)
