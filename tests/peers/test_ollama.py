"""A real Ollama with SmolLM2-135M-Instruct. It takes `ignore_eos` without a word, and does nothing with it."""

import json
import os
import socket
import subprocess

import pytest

from tests.peers.install import conda_environment, running
from tests.peers.test_llama import TOKENIZER, model_file, sent

MODELFILE = '''FROM {}
TEMPLATE """{{{{ range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""
PARAMETER num_ctx 512
PARAMETER num_thread 1
'''


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Its address."""
    home, program = tmp_path_factory.mktemp("ollama"), conda_environment("ollama", "ollama=0.24.0=cpu*") / "ollama"
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}

    def call(*arguments):
        return subprocess.run([program, *arguments], env=environment, capture_output=True, timeout=300)

    with running([program, "serve"], home / "log", lambda: not call("list").returncode, env=environment):
        (home / "Modelfile").write_text(MODELFILE.format(model_file()))
        created = call("create", "smol", "--file", home / "Modelfile")
        assert not created.returncode, created.stderr
        yield address
        call("stop", "smol")  # The model runs in a process of its own.


def measure(loadgen, address, *flags):
    """The outcome, the level, and the requests of the export."""
    flags += ("--streaming", "-o", "run.json", "--profile-export-file", "export.json")
    outcome = loadgen("-m", "smol", "--service-kind", "openai", "-u", address, *flags, timeout=300)
    run, export = (json.loads((loadgen.folder / name).read_text()) for name in ("run.json", "export.json"))
    return outcome, run["levels"][0], export["experiments"][0]["requests"]


def test_generated_prompts_have_their_lengths_by_ollamas_count(ollama, loadgen):
    flags = "--prompt-tokens", "8:24", "--output-tokens", 3, "--tokenizer", TOKENIZER, "--request-count", 3
    outcome, level, requests = measure(loadgen, ollama, *flags)
    words = sum(len(sent(request)["messages"][0]["content"].split()) for request in requests)
    assert (outcome.code, level["errors"], level["tokens"]["source"]) == (0, {}, "usage")
    assert level["tokens"]["prompt"] == words + 3 * 9  # The template above has nine tokens.
    assert level["tokens"]["output"] <= level["tokens"]["asked"] == 9


def test_replies_that_stop_early_are_counted_as_they_are_and_pass_no_gate(ollama, loadgen):
    said = {"system": "You are a helpful AI assistant named SmolLM.", "user": "What is the capital of France?"}
    messages = [{"role": role, "content": text} for role, text in said.items()]
    (loadgen.folder / "in.json").write_text(json.dumps({"messages": messages}))
    flags = "--input-data", "in.json", "--output-tokens", 200, "--extra-body", '{"temperature": 0}'
    outcome, level, requests = measure(loadgen, ollama, *flags, "--request-count", 1, "--require", "mean<600s")
    assert all(sent(request)["ignore_eos"] for request in requests)
    assert 0 < level["tokens"]["output"] < level["tokens"]["asked"] / 2
    assert outcome.code != 0
    assert "where 200 were asked for" in outcome.out and "ignore_eos" in outcome.out
