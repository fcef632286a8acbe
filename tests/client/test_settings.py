"""Wrong keywords, and messages that name keywords."""

import pytest

from loadgen import Client, LoadgenError
from tests.proxy import http_proxy, refusal


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"url": "ftp://host"}, "is not an address"),
        ({"protocol": "GRPC"}, "neither 'http' nor 'grpc'"),
        ({"shared_memory": "gpu"}, "none of 'system', 'cuda' and None"),
        ({"timeout": 0}, "not a number of seconds"),
        ({"max_in_flight": 0}, "not a whole number of 1 or more"),
        ({"ca_file": "ca.pem"}, "url has no TLS"),
        ({"headers": {"key": "a\r\nb: c"}}, "holds a line break"),
        ({"headers": {"te": "x"}}, "cannot be set with headers="),
        ({"server_cuda_device": -1}, "server_cuda_device=-1 is not a whole number"),
        ({"model_version": "1/infer"}, "is not a version"),
        ({"model_version": 9}, "Choose with model_version= from: 1"),
        ({"model": "pace"}, "Did you mean: paced"),
        ({"model": "tokens"}, "is decoupled"),
        ({"protocol": "grpc"}, "speaks HTTP, not gRPC.\nUse protocol='http'"),
    ],
)
def test_wrong_settings_are_explained(triton, options, words):
    with pytest.raises(LoadgenError, match=words), Client(**{"model": "paced", "url": triton.http} | options):
        pass


def test_advice_names_keywords_and_the_servers_own_words_stay_as_they_are(triton):
    with (
        http_proxy(triton.http, lambda _: refusal(403, "restart me with -u and --timeout")) as address,
        pytest.raises(LoadgenError, match=r"restart me with -u and --timeout\nGive credentials, such as: headers=\{"),
        Client("paced", url=address),
    ):
        pass
