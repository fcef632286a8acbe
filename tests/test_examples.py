import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
PRINTED = {
    "blocking.py": ["[0. 0. 0. 0.]", "[1. 1. 1. 1.]", "[2. 2. 2. 2.]"],
    "with_asyncio.py": ["20 (1, 84, 5040)"],
    "in_place.py": ["(80, 5040) 0.0"] * 3,
    "cuda.py": ["0 (2, 84, 5040)"],
}


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.gpu] * ("cuda" in name)) for name in PRINTED])
def test_a_script_prints_what_the_model_answers(triton, name):
    done = python("-W", "error::ResourceWarning", EXAMPLES / name, f"grpc://{triton.grpc}")
    assert (done.returncode, done.stderr, done.stdout.splitlines()) == (0, "", PRINTED[name])


def test_a_measurement_runs_as_a_test(triton):
    done = python("-m", "pytest", "-pno:cacheprovider", EXAMPLES / "test_speed.py", SERVER_URL=f"grpc://{triton.grpc}")
    assert "1 passed" in done.stdout, done.stdout


def test_every_example_is_tested():
    assert {path.name for path in EXAMPLES.glob("*.py")} == {*PRINTED, "test_speed.py"}
