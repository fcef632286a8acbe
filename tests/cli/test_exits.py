"""Exit codes of runs in which no reply is good."""

import pytest

from tests.load.running import run_here
from tests.proxy import Reply, http_proxy


def test_a_run_in_which_every_reply_is_broken_exits_3(tmp_path, triton):
    with http_proxy(triton.http, lambda request: Reply(200, b"{}", {})) as address:
        outcome = run_here(tmp_path, "-m", "chat", "--service-kind", "openai", "-u", address, "-o", "run.json")
    assert outcome.code == 3, outcome.err
    assert "bad_reply" in outcome.out


@pytest.mark.parametrize("rule", ["--duration", "--request-count"])
def test_a_first_reply_that_breaks_the_signature_exits_3(tmp_path, triton, rule):
    outcome = run_here(tmp_path, "-m", "liar", "-u", triton.http, rule, "5")
    assert outcome.code == 3 and "--skip-reply-check" in outcome.err
