"""TLS and mutual TLS: Triton's own for gRPC, and a proxy's for HTTP."""

import pytest

from tests.proxy import Certificates, complaints, http_proxy, in_turn, over, saved

RUN = ("-m", "paced", "--request-count", 3, "--shared-memory", "system")  # So that every kind of call is made.
NAME = ("--tls-server-name", "triton.test")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


def secure_triton(own_triton, files, mutual):
    flags = [f"--grpc-server-cert={files['server.pem']}", f"--grpc-server-key={files['server.key']}"]
    flags += [f"--grpc-root-cert={files['ca.pem']}", f"--grpc-use-ssl{'-mutual' * mutual}=true"]
    return own_triton(["paced"], flags=flags)


def check(loadgen, accepted, refused):
    """`refused` has the flags of each run, and then what its error says."""
    runs = accepted | {name: flags for name, (*flags, _) in refused.items()}
    outcomes = in_turn(loadgen, {name: [*RUN, *flags] for name, flags in runs.items()})
    for name in accepted:
        assert (outcomes[name].code, complaints(outcomes[name])) == (0, []), name
        (level,) = saved(loadgen, name)["levels"]
        assert level["requests"] == 3 <= level["server"]["requests"]
    for name, (*_, words) in refused.items():
        outcome = outcomes[name]
        assert outcome.code == 99 and outcome.err.startswith("error: ") and words in outcome.err, (name, outcome.err)


def test_grpc_verifies_the_server_by_default(loadgen, own_triton, files, monkeypatch):
    server = secure_triton(own_triton, files, mutual=False)
    secure, ca = ["-u", f"grpcs://{server.grpc}"], "--ssl-grpc-root-certifications-file"
    monkeypatch.setenv("SSL_CERT_FILE", str(files["ca.pem"]))  # As if the system trusted it.
    accepted = {"system": [*secure, *NAME]}
    refused = {
        "stranger": [*secure, *NAME, ca, files["stranger.pem"], f"Give its CA with {ca}"],
        "misnamed": [*secure, "mismatch"],
        "plain": [*over("unary", server), "It may want TLS"],
        "missing": [*secure, ca, "nowhere.pem", "cannot read PEM certificates from nowhere.pem"],
    }
    check(loadgen, accepted, refused)


def test_grpc_with_a_client_certificate(loadgen, own_triton, files):
    server = secure_triton(own_triton, files, mutual=True)
    trust = "--ssl-grpc-use-ssl", "--ssl-grpc-root-certifications-file", files["ca.pem"], *NAME
    own = "--ssl-grpc-certificate-chain-file", files["client.pem"], "--ssl-grpc-private-key-file", files["client.key"]
    accepted = {name: [*over(name, server), *trust, *own] for name in ("unary", "stream", "sdk-stream")}
    check(loadgen, accepted, {"anonymous": [*over("unary", server), *trust, "a client certificate"]})
    assert server.regions() == []


def test_https_verifies_the_server_by_default(loadgen, triton, files):
    with http_proxy(triton.http, prefix="/team/triton", tls=files.server_context(mutual=False)) as address:
        url, ca = ["-u", f"https://{address}/team/triton/"], ["--ssl-https-ca-certificates-file", files["ca.pem"]]
        accepted = {
            "any-name": [*url, *ca, "--ssl-https-verify-host", 0],
            "any-peer": [*url, "--ssl-https-verify-peer", 0],
        }
        refused = {
            "stranger": [*url, *NAME, "Give its CA with --ssl-https-ca-certificates-file"],
            "misnamed": [*url, *ca, "mismatch"],
            "nameless": [*url, "--tls-server-name", "a..b", "--tls-server-name is not a host name"],
            "no-tls": ["-u", f"https://{triton.http}", "Does this port use TLS"],
        }
        check(loadgen, accepted, refused)


def test_https_with_a_client_certificate(loadgen, triton, files):
    with http_proxy(triton.http, tls=files.server_context(mutual=True)) as address:
        trust = "-u", f"https://{address}", "--ssl-https-ca-certificates-file", files["ca.pem"], *NAME
        own, key = "--ssl-https-client-certificate-file", "--ssl-https-private-key-file"
        der = "--ssl-https-client-certificate-type", "DER", "--ssl-https-private-key-type", "DER"
        accepted = {
            "pem": [*trust, own, files["client.pem"], key, files["client.key"]],
            "der": [*trust, own, files["client.pem.der"], key, files["client.key.der"], *der],
        }
        refused = {
            "anonymous": [*trust, "a client certificate"],
            "wrong-key": [*trust, own, files["client.pem"], key, files["server.key"], "must belong together"],
        }
        check(loadgen, accepted, refused)
