import pytest

from loadgen.errors import LoadgenError
from loadgen.targets.addresses import parse_urls

SECRET = "hunter2hunter2"


@pytest.mark.parametrize(
    ("text", "protocol", "secure", "endpoint"),
    [
        ("host:9000", None, False, "host:9000"),
        (" HTTP://Host:9000/ ", "http", False, "host:9000"),
        ("https://host/a/b/", "http", True, "host:443/a/b"),
        ("https://me:p%2Fw@host", "http", True, "host:443"),
        ("grpc://host", "grpc", False, "host:8001"),
        ("grpcs://host", "grpc", True, "host:443"),
        ("[::1]:8001", None, False, "[::1]:8001"),
    ],
)
def test_forms_of_an_address(text, protocol, secure, endpoint):
    (url,) = parse_urls("-u", text)
    assert (url.protocol, url.secure, str(url.endpoint(protocol or "http", False))) == (protocol, secure, endpoint)


@pytest.mark.parametrize(
    "text",
    [
        f"http://me:{SECRET},x@host",
        f"http://me:12/{SECRET}@host",
        f"http://me:{SECRET}#@host",
        f"htp://me:{SECRET}@host",
        f"http://me:{SECRET}@host:port",
        f"http://host?token={SECRET}",
        f"Authorization: Bearer {SECRET}",
    ],
)
def test_a_bad_address_is_refused_without_its_secret(text):
    with pytest.raises(LoadgenError, match="is not an address") as caught:
        parse_urls("-u", text)
    assert SECRET not in str(caught.value)
