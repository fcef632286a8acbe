"""From the flags that were given to a Plan, refusing what contradicts and warning of what is idle."""

import re
from dataclasses import replace

from loadgen.analysis.parsing import parse_metric, parse_share, parse_threshold
from loadgen.cli import connecting, serving
from loadgen.cli.flags import MOST_IN_FLIGHT
from loadgen.cli.given import LOAD_MODES, RULES, Given, spell
from loadgen.cli.values import parse_parameters, parse_range, parse_shapes
from loadgen.errors import LoadgenError
from loadgen.plan import Data, Endpoint, Gates, Load, Measurement, Plan, Sequences

_MOST_RATE = 1e9
_MOST_LEVELS = 10_000
_VERSUS_REPEATS = 4
_DEPRECATED = {
    "first_concurrency": "--concurrency-range",
    "last_concurrency": "--concurrency-range",
    "dynamic_concurrency": "--concurrency-range",
    "zeros": "--input-data zero",
    "data_directory": "--input-data",
}


def make_plans(given: Given) -> tuple[dict[str | None, Plan], bool]:
    """By variant, and whether they are models to be loaded at once."""
    models = given.models()
    if not models:
        return connecting.variants(given, make_plan(given)), False
    plans: dict[str | None, Plan] = {}
    for model in models:
        plan = make_plan(model)
        if unfit := {"versus", "slo", "binary_search", "profile_export_file"} & model.keys():
            raise LoadgenError(f"{spell(min(unfit))} is for one model, and the profile lists {len(models)}.")
        if _has_several_levels(plan.load) or plan.measurement.rule == "count":
            raise LoadgenError(
                f"model '{plan.model}' is loaded beside others, so it takes one steady load, not a range or a count."
            )
        name = plan.model + (f":{plan.version}" if plan.version else "")
        plans[f"{name} ({len(plans) + 1})" if name in plans else name] = plan
    return plans, True


def _has_several_levels(load: Load) -> bool:
    return load.end is None or load.start + load.step <= load.end


def make_plan(given: Given) -> Plan:
    if not given.get("model"):
        raise LoadgenError("no model is named.\nGive -m MODEL, or try `loadgen demo`.")
    service = serving.service(given)
    if not re.fullmatch(r"[-\w.]*", given.get("model_version", "")):
        raise LoadgenError(f"-x {given['model_version']!r} is not a version.\nGive one such as -x 2.")
    given.warnings += [f"{spell(name)} is deprecated: use {new}" for name, new in _DEPRECATED.items() if name in given]
    for name, none in (("request_count", 0), ("percentile", -1)):  # perf_analyzer's ways to say that there is none.
        if given.get(name) == none:
            del given[name]
    if given.get("percentile", 1) <= 0:
        raise LoadgenError(f"--percentile {given['percentile']:g} is out of range: give more than 0 and less than 100.")
    for ways in (LOAD_MODES, RULES):
        chosen = [min(way & given.keys()) for way in ways if way & given.keys()]
        if ways is RULES and "request_count" in chosen:
            given.idle("with --request-count", *sorted(RULES[-1]))
            chosen = [name for name in chosen if name in given]
        given.refuse_with(*chosen or [""])
    connection = serving.with_key(given, connecting.connection(given, given.get("url", "localhost")))
    load = _load(given)
    return Plan(
        given["model"],
        given.get("model_version", ""),
        given.get("seed", 0),
        connection,
        serving.transport(given, service, connection.protocol),
        _data(given),
        _sequences(given, load),
        load,
        _measurement(given, load, connection.endpoints[0]),
        _gates(given),
        service,
        _trace(given),
    )


def _load(given: Given) -> Load:
    load = _levels(given)
    ranged = load.mode in ("concurrency", "rate")
    given.refuse_with("slo", "latency_threshold", "binary_search", "request_count")
    for search in ("slo", "binary_search"):
        given.refuse_with(search, "repeat", "versus", "baseline")
        if search in given and not ranged:
            raise LoadgenError(f"{spell(search)} searches a --concurrency-range or a --request-rate-range.")
    given.refuse_with("versus", "baseline", "profile_export_file")
    limit_ms = given.get("latency_threshold") or None
    if "binary_search" in given and (limit_ms is None or load.end is None or load.end < load.start):
        raise LoadgenError("--binary-search needs a limit (-l MS), and a range whose END is at least its START.")
    if load.end is None and limit_ms is None and "slo" not in given:
        raise LoadgenError("a range that ends in 0 goes on until a latency limit.\nGive one with -l MS.")
    searched = "slo" in given or "binary_search" in given
    if ranged and not searched and ((load.end or 0) - load.start) / load.step > _MOST_LEVELS:
        raise LoadgenError(f"the range has more than {_MOST_LEVELS:,} levels.\nGive a larger STEP.")
    if load.mode != "rate":
        given.idle("without a request rate", "request_distribution")
    if load.mode in ("concurrency", "periodic") and load.end is not None:
        given.idle("with a concurrency", "max_in_flight")
    if load.mode == "periodic":
        given.idle("with --periodic-concurrency-range", "workers", "ray_address")
    else:
        given.idle("without --periodic-concurrency-range", "request_period")
    return replace(
        load,
        **given.pick(distribution="request_distribution", request_period="request_period", ray_address="ray_address"),
        workers=_workers(given),
        **given.pick(binary_search="binary_search", max_in_flight="max_in_flight"),
        latency_limit_ms=limit_ms,
        slo=tuple(map(parse_threshold, given.get("slo", ()))),
        repeats=given.get("repeat", _VERSUS_REPEATS if "versus" in given else 1),
    )


def _workers(given: Given) -> int | None:
    text = given.get("workers", "auto").lower()
    if text != "auto" and not (text.isascii() and text.isdigit() and len(text) < 5 and int(text)):
        raise LoadgenError(f"--workers {text!r} is neither auto nor a number from 1 to 9999.")
    if "ray_address" in given:
        if given.get("shared_memory", "none") != "none":
            raise LoadgenError(
                "--shared-memory cannot be used with --ray-address: a region lies on the server's machine, "
                "and Ray's workers run on others.\nLeave one out."
            )
        given.refuse_with("ray_address", "profile_export_file")
        if re.match(r"(\w+://)?(localhost|127\.|\[::1)", given.get("url", "localhost")):
            given.warnings.append("each Ray worker will take the loopback address of -u for its own node's")
    return None if text == "auto" else int(text)


def _levels(given: Given) -> Load:
    if "request_rate_range" in given:
        return Load("rate", *parse_range("--request-rate-range", given["request_rate_range"], False, _MOST_RATE))
    if "session_concurrency" in given:
        return Load("concurrency", given["session_concurrency"])
    if "request_intervals" in given:
        return Load("intervals", intervals_file=given["request_intervals"])
    if "fixed_schedule" in given:
        if not _files(given):
            raise LoadgenError("--fixed-schedule needs --input-data FILE.json, with a timestamp in each step.")
        return Load("schedule")
    if (text := given.get("periodic_concurrency_range")) is not None:
        start, end, step = parse_range("--periodic-concurrency-range", text, True, MOST_IN_FLIGHT)
        if end is None or end < start or (end - start) % step:
            raise LoadgenError(f"--periodic-concurrency-range {text} must reach its END from its START in whole STEPs.")
        return Load("periodic", start, end, step)
    if "slo" in given and not LOAD_MODES[0] & given.keys():
        return Load("rate", end=None)
    text = given.get("concurrency_range", f"{given.get('first_concurrency', 1)}:{given.get('last_concurrency', 1)}")
    return Load("concurrency", *parse_range("--concurrency-range", text, True, MOST_IN_FLIGHT))


def _measurement(given: Given, load: Load, server: Endpoint) -> Measurement:
    if load.mode in ("schedule", "periodic"):
        mode = "fixed_schedule" if load.mode == "schedule" else "periodic_concurrency_range"
        given.refuse_with(mode, "request_count")
        given.idle(f"with {spell(mode)}", *(name for way in RULES for name in sorted(way)))
        rule = "count"
    elif count := given.get("request_count"):
        if _has_several_levels(load):
            raise LoadgenError("--request-count measures one level.\nGive a single concurrency or rate, not a range.")
        if load.mode == "concurrency" and count < load.start:
            raise LoadgenError(f"--request-count {count} is too few to hold a concurrency of {load.start}.\nGive more.")
        rule = "count"
    elif RULES[-1] & given.keys():
        rule = given.get("measurement_mode", "time_windows")
        given.idle(f"with {rule}", "measurement_interval" if rule == "count_windows" else "measurement_request_count")
    else:
        rule = "duration" if "duration" in given else "precision"
    named = given.pick(
        precision_percent="precision",
        max_duration_s="max_duration",
        duration_s="duration",
        window_ms="measurement_interval",
        window_requests="measurement_request_count",
        stability_percent="stability_percentage",
        max_windows="max_trials",
        request_count="request_count",
        warmup_requests="warmup_request_count",
        percentile="percentile",
    )
    models = [each.strip().partition(":")[::2] for each in given.get("bls_composing_models", "").split(",") if each]
    url = connecting.metrics_url(given, server)
    named |= given.pick(metrics_interval_ms="metrics_interval")
    return Measurement(rule, **named, composing_models=tuple(models), metrics_url=url)  # type: ignore[arg-type]


def _files(given: Given) -> tuple[str, ...]:
    sources = [*given.get("input_data", ()), *([given["data_directory"]] if "data_directory" in given else [])]
    return tuple(source for source in sources if source.lower() not in ("random", "zero"))


def _data(given: Given) -> Data:
    files, kinds = _files(given), [source.lower() for source in given.get("input_data", ())]
    kinds = [kind for kind in kinds if kind in ("random", "zero")] + ["zero"] * ("zeros" in given)
    if files and kinds:
        raise LoadgenError(f"--input-data is given both '{kinds[0]}' and a file. Choose one.")
    if files:
        given.idle("with data from a file", "string_length", "string_data")
    else:
        given.idle("without validation data", "rtol", "atol")
    return Data(
        "zero" if kinds[-1:] == ["zero"] else "random",
        files,
        shapes=parse_shapes(given.get("shape", ())),
        parameters=parse_parameters(given.get("request_parameter", ())),
        check_reply="skip_reply_check" not in given,
        **given.pick(batch_size="batch_size", string_length="string_length", string_data="string_data"),
        **given.pick(vary="vary_inputs", rtol="rtol", atol="atol"),
    )


def _sequences(given: Given, load: Load) -> Sequences:
    if load.mode == "concurrency":
        given.idle("with a concurrency, which is itself the number of sequences", "num_of_sequences")
    sequences = Sequences(**given.pick(count="num_of_sequences", variation_percent="sequence_length_variation"))
    if "sequence_id_range" in given:
        text = given["sequence_id_range"]
        ids = re.fullmatch(r"([0-9]{1,18})(?::([0-9]{1,18}))?", text)
        if ids is None or not 0 < int(ids[1]) < int(ids[2] or 2**63):
            raise LoadgenError(f"--sequence-id-range {text!r} is not FIRST or FIRST:END, with 0 < FIRST < END.")
        sequences = replace(sequences, first_id=int(ids[1]), end_id=int(ids[2]) if ids[2] else None)
    return replace(sequences, length=given.get("sequence_length") or None)


def _gates(given: Given) -> Gates:
    if "baseline" not in given and "versus" not in given:
        given.idle("without --baseline or --versus", "tolerance")
    gates = Gates(requirements=tuple(map(parse_threshold, given.get("require", ()))))
    # A threshold on errors is the user's word on how many may fail, so it is that gate which decides.
    judged = any(
        parse_threshold(text).figure == "errors" for text in (*given.get("require", ()), *given.get("slo", ()))
    )
    return replace(
        gates,
        max_error_rate=parse_share(given["max_error_rate"]) if "max_error_rate" in given else float(judged),
        tolerance=parse_share(given["tolerance"]) if "tolerance" in given else gates.tolerance,
        metrics=tuple(map(parse_metric, given.get("metric", ()))) or gates.metrics,
    )


def _trace(given: Given) -> dict[str, tuple[str, ...]]:
    numbers = given.pick(trace_rate="trace_rate", trace_count="trace_count", log_frequency="log_frequency")
    settings: dict[str, tuple[str, ...]] = {name: (str(value),) for name, value in numbers.items()}
    if "trace_level" in given:
        settings["trace_level"] = tuple(level.upper() for level in given["trace_level"])
    return settings
