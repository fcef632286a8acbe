"""Triton's Model Analyzer, with loadgen in perf_analyzer's place."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.peers.install import pinned_environment
from tests.support import Model

LOADGEN = Path(sys.executable).with_name("loadgen")


def profile(triton, folder, program, models, flags, search):
    """Model Analyzer's results by config. `program` stands in for perf_analyzer, and is given `flags`."""
    (folder / "config.yaml").write_text(json.dumps({"perf_analyzer_flags": {"stability-percentage": 1000, **flags}}))
    command = [
        *(pinned_environment("model-analyzer") / "model-analyzer", "profile", "--config-file=config.yaml"),
        f"--perf-analyzer-path={program}",
        *("--triton-launch-mode=remote", f"--model-repository={triton.repository}", f"--profile-models={models}"),
        f"--triton-http-endpoint={triton.http}",
        f"--triton-grpc-endpoint={triton.grpc}",
        f"--triton-metrics-url=http://{triton.metrics}/metrics",
        *(*search, "--skip-summary-reports", "--skip-detailed-reports"),
    ]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not (folder / "perf_analyzer_error.log").exists(), done.stdout
    # Its tables come only with its PDF reports, so the results are read from where it keeps them.
    checkpoint = json.loads(max((folder / "checkpoints").glob("*.ckpt")).read_text())
    return checkpoint["ResultManager.results"]["_results"][models]


def test_model_analyzer_profiles_through_loadgen_and_records_true_figures(own_triton, tmp_path):
    triton = own_triton({"sleeper": Model(max_batch_size=4, parameters={"sleep_ms": 20})})
    search = ["--run-config-search-disable", "--concurrency=1,4", "--batch-sizes=2"]
    results = profile(triton, tmp_path, LOADGEN, "sleeper", {}, search)
    _, runs = results["sleeper_config_default"]
    measured = [run["_model_config_measurements"][0] for run in runs.values()]
    assert [each["_model_specific_pa_params"]["concurrency-range"] for each in measured] == [1, 4]
    for concurrency, each in zip((1, 4), measured, strict=True):
        figures = {name.removeprefix("perf_"): record["_value"] for name, record in each["_non_gpu_data"]}
        # The model sleeps 20 ms for one request at a time, and Little's law ties the rest together.
        assert 20 <= figures["server_compute_infer"] < 40
        assert figures["server_queue"] >= 20 * (concurrency - 1) * 0.5
        assert figures["latency_p99"] >= figures["latency_p90"] >= 20 * concurrency
        assert figures["throughput"] / 2 * figures["latency_avg"] / 1000 == pytest.approx(concurrency, rel=0.15)


def test_model_analyzer_profiles_two_models_at_once_through_mpiexec(own_triton, open_mpi, tmp_path):
    sleeps_ms = {"short": 10, "long": 30}
    triton = own_triton({name: Model(max_batch_size=1, parameters={"sleep_ms": ms}) for name, ms in sleeps_ms.items()})
    (link := tmp_path / "perf_analyzer").symlink_to(LOADGEN)
    search = [
        *("--run-config-profile-models-concurrently-enable", "--run-config-search-mode=quick"),
        *("--run-config-search-max-instance-count=1", "--run-config-search-max-model-batch-size=1"),
        *("--run-config-search-max-concurrency=1", "--concurrency-sweep-disable"),
    ]
    results = profile(triton, tmp_path, link, "short,long", {"measurement-request-count": 10}, search)
    _, runs = next(iter(results.values()))
    measured = next(iter(runs.values()))["_model_config_measurements"]
    for sleep_ms, each in zip(sleeps_ms.values(), measured, strict=True):
        figures = {name: record["_value"] for name, record in each["_non_gpu_data"]}
        assert figures["perf_latency_avg"] >= figures["perf_server_compute_infer"] >= sleep_ms
