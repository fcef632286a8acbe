"""--enable-mpi under Open MPI's mpiexec. The models' own records say when each load was on."""

import json
import subprocess
import sys

import pytest

from tests.support import Model, start_triton

pytestmark = pytest.mark.usefixtures("open_mpi")


@pytest.fixture(scope="module")
def server(installation):
    models = {name: Model("recorder.py", max_batch_size=1) for name in ("first", "second")}
    with start_triton(installation, models | {"dying": Model(parameters={"fail_after": 5})}) as running:
        yield running


@pytest.fixture
def mpiexec(server, tmp_path):
    """Runs a rank for each string of flags. Gives the process, and each rank's levels."""

    def run(*ranks):
        command = ["mpiexec", "--allow-run-as-root"]
        for rank, flags in enumerate(ranks):
            command += [*[":"] * bool(rank), "-n", "1", sys.executable, "-m", "loadgen", "--enable-mpi"]
            command += ["-u", server.http, "-o", f"{rank}.json", *flags.split()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert "Traceback" not in done.stderr, done.stderr
        return done, [json.loads(path.read_text())["levels"] for path in sorted(tmp_path.glob("?.json"))]

    yield run
    for name in ("first", "second"):
        server.records(name)


def test_a_rank_that_is_done_keeps_its_load_on_until_the_other_is(mpiexec, server):
    flags = "--request-rate-range 50 --workers 1 --discard 0 --duration"
    done, ((short,), (long,)) = mpiexec(f"-m first {flags} 1", f"-m second {flags} 3")
    assert done.returncode in (0, 2), done.stderr
    # Requests are due every 20 ms, so their number tells how long a load was on, however late the host ran them.
    assert long["requests"] >= 125
    assert len(server.records("first")) - 1 == short["ledger"]["sent"] >= 125


def test_counted_ranks_send_exactly_their_counts(mpiexec, server):
    done, _ = mpiexec("-m first --request-count 3", "-m second --request-count 200")
    assert done.returncode == 0, done.stderr
    assert [len(server.records(name)) for name in ("first", "second")] == [3, 200]
    assert "Request count: 200" in done.stdout and "\x1b" not in done.stdout


def test_a_rank_that_cannot_start_ends_the_other_before_its_load(mpiexec, server):
    done, levels = mpiexec("-m first", "-m second --concurrency-range 1:2")
    assert (done.returncode, levels, len(server.records("first"))) == (99, [], 1)
    assert "each rank holds one load" in done.stderr
    assert "MPI rank 1 ended early" in done.stderr


def test_a_rank_that_fails_interrupts_the_other(mpiexec):
    done, ((healthy,), (dying,)) = mpiexec("-m first --request-rate-range 20 --duration 100", "-m dying --workers 1")
    assert done.returncode != 0
    assert (healthy["status"], dying["status"]) == ("interrupted", "failed")
    assert "was interrupted: the load on MPI rank 1 ended first" in done.stderr
