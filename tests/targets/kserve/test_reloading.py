"""Loading and restoring on a real Triton. tests/peers/test_tune.py has whole runs of the command."""

import asyncio
import json
import shutil
import threading
from contextlib import contextmanager, suppress

import pytest

from loadgen.demo import server as serving
from loadgen.errors import LoadgenError
from loadgen.planning.flags import Flags
from loadgen.planning.tuning import tune_plan
from loadgen.targets.kserve import reloading
from loadgen.targets.kserve.reloading import CandidateError, Reloader
from tests.support import Model, ensemble, start_triton

MODELS = {
    "m": Model("picky.py", max_batch_size=8, config="dynamic_batching { preferred_batch_size: [2, 4] }"),
    "large": Model("picky.py", parameters={"room": 2}),
    "step": Model("picky.py"),
    "outer": ensemble(("step", {"IN": "IN"}, "OUT")),
}
INFER = {"inputs": [{"name": "IN", "shape": [4], "datatype": "FP32", "data": [0] * 4}]}


@pytest.fixture(scope="module")
def server(installation):
    with start_triton(installation, MODELS) as running:
        yield running


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(reloading, "_WATCH_S", 0.1)
    return tmp_path / "loadgen"


def plan_for(server, model, protocol="http"):
    return tune_plan(Flags({"model": model, "url": server.url(protocol), "protocol": protocol}))


@contextmanager
def opened(server, model, protocol="http", warnings=None):
    """Yields a function that loads changed settings into the model or its step, and the reloader's own `restore`."""
    reloader = Reloader(plan_for(server, model, protocol), (warnings if warnings is not None else []).append)
    with asyncio.Runner() as loop:
        try:
            (tunable,) = loop.run(reloader.open(lambda names: {names[0]: ["mode"]}))
            yield (
                lambda changes: loop.run(reloader.apply({tunable.name: tunable.settings | changes})),
                lambda: loop.run(reloader.restore()),
            )
        finally:
            loop.run(reloader.close())


def override(server, name, config):
    server.call(f"repository/models/{name}/load", {"parameters": {"config": json.dumps(config)}})


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_config_that_was_served_comes_back_though_the_file_says_otherwise(server, state, protocol):
    served = server.call("models/m/config") | {"max_batch_size": 6}
    override(server, "m", served)
    files = {path: path.stat().st_mtime_ns for path in server.repository.rglob("*")}
    with opened(server, "m", protocol) as (apply, restore):
        apply({"max-batch-size": 4, "queue-delay-us": 500, "preferred-batch-size": 2})
        loaded = server.call("models/m/config")
        assert loaded["max_batch_size"] == 4
        assert loaded["dynamic_batching"]["max_queue_delay_microseconds"] == 500
        assert [path.stat().st_mode & 0o777 for path in state.iterdir()] == [0o600]
        assert restore()
    assert server.call("models/m/config") == served
    assert not list(state.iterdir())
    assert files == {path: path.stat().st_mtime_ns for path in server.repository.rglob("*")}


def test_an_ensemble_serves_again_after_its_step_failed_to_load(server):
    before = server.call("models/step/config")
    with opened(server, "outer") as (apply, restore):
        with pytest.raises(CandidateError, match=r"it did not load: MemoryError: no room$"):
            apply({"parameters.mode": "unloadable"})
        apply({"instances": 2})
        assert server.call("models/step/config")["instance_group"][0]["count"] == 2
        assert server.call("models/outer/infer", INFER)["outputs"]
        with pytest.raises(CandidateError):
            apply({"parameters.mode": "unloadable"})
        assert restore()
    assert server.call("models/step/config") == before
    assert server.call("models/outer/infer", INFER)["outputs"]


def test_a_candidate_that_fills_the_memory_gives_up_instances_to_let_the_config_back_in(server):
    before = server.call("models/large/config")
    with opened(server, "large") as (apply, restore):
        apply({"parameters.mode": "other"})
        while server.call("models/large/config")["instance_group"][0]["count"] < 2:
            with suppress(CandidateError):  # Triton ends the instance that was replaced in the background.
                apply({"parameters.mode": "other", "instances": 2})
        restore()
    assert server.call("models/large/config") == before


def test_a_model_that_others_use_through_an_ensemble_is_refused(server, monkeypatch):
    monkeypatch.setattr(reloading, "_WATCH_S", 1)
    done = threading.Event()

    def use():
        while not done.is_set():
            server.call("models/outer/infer", INFER)

    server.call("models/outer/infer", INFER)
    (other := threading.Thread(target=use)).start()
    try:
        with pytest.raises(LoadgenError, match=r"(?s)other clients.*--allow-other-clients"), opened(server, "step"):
            pass
    finally:
        done.set()
        other.join()


def test_a_second_run_is_refused_and_a_config_that_someone_else_loads_is_left_alone(server):
    theirs = server.call("models/m/config") | {"max_batch_size": 7}
    with opened(server, "m") as (apply, restore):
        apply({"queue-delay-us": 1})
        with pytest.raises(LoadgenError, match="another `loadgen tune` is tuning"), opened(server, "m"):
            pass
        override(server, "m", theirs)
        with pytest.raises(LoadgenError, match="someone else has loaded"):
            restore()
    assert server.call("models/m/config") == theirs


def test_a_return_to_the_original_config_during_a_trial_is_noticed(server):
    before, reloader = server.call("models/step/config"), Reloader(plan_for(server, "step"), print)

    async def trial():
        (step,) = await reloader.open(lambda names: {})
        await reloader.apply({"step": step.settings | {"instances": 2}})
        await reloader.check_still_loaded()
        override(server, "step", before)
        with pytest.raises(LoadgenError, match="someone else has loaded"):
            await reloader.check_still_loaded()
        await reloader.restore()
        await reloader.close()

    asyncio.run(trial())
    assert server.call("models/step/config") == before


def test_auto_complete_is_noticed_and_a_new_version_in_the_repository_does_not_take_over(own_triton):
    model, warnings = Model("picky.py", max_batch_size=8), []
    triton = own_triton({"m": model}, auto_complete=True)
    shutil.copytree(triton.repository / "m/1", triton.repository / "m/2")
    with opened(triton, "m", warnings=warnings) as (apply, restore):
        with pytest.raises(CandidateError, match="auto-complete turns dynamic batching on again"):
            apply({"dynamic-batching": "off"})
        restore()
    assert [each["version"] for each in triton.call("repository/index", {"ready": True})] == ["1"]
    assert "version_policy now names 1" in warnings[0]


def test_a_server_without_explicit_model_control_is_told_the_flag(own_triton, monkeypatch):
    start = serving._start

    def without_control(command, *more):
        return start([word for word in command if not word.startswith(("--model-control", "--load-model"))], *more)

    monkeypatch.setattr(serving, "_start", without_control)
    with pytest.raises(LoadgenError, match="--model-control-mode=explicit"), opened(own_triton({"m": Model()}), "m"):
        pass
