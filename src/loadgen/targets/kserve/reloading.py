"""Loads a Triton model with other settings, and puts its config back.

The config is put back as an override too. A plain load keeps the last override while the model's files are unchanged.
Once they have changed it reads config.pbtxt, which need not be what was being served.

Each candidate's instance groups carry the run's id in their names, which Triton ignores. So the server itself shows
that a run was killed, and the id names the file in which that run saved the configs.
"""

import asyncio
import os
import re
import secrets
import shlex
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from loadgen.errors import BAD_REPLY, CONNECTION, TIMEOUT, LoadgenError
from loadgen.inputs.signature import Document
from loadgen.plan import Plan
from loadgen.result import Settings
from loadgen.targets.kserve import model_config
from loadgen.targets.kserve.control import Control, ControlError, ModelTree, describe_model, read_server_metadata
from loadgen.targets.kserve.counters import StatisticsReader
from loadgen.targets.kserve.model_config import BATCHING, INSTANCES, Tunable

_MARK = re.compile(r"loadgen-tune-([0-9a-f]{12})-")
_LOAD_TIMEOUTS = 10  # A load may take this many times --timeout.
_WATCH_S = 3.0  # For other clients' requests.
_RELEASE_S = 2.0  # Triton frees the memory of a dropped instance some time after it has answered.
_NO_ANSWER = (CONNECTION, TIMEOUT, BAD_REPLY)


class CandidateError(LoadgenError):
    """The server would not run these settings."""


class _Saved(msgspec.Struct):
    """The server before the run."""

    configs: dict[str, dict[str, Any]]  # Of the models that are tuned, and then of the ensembles that use them.
    versions: dict[str, list[str]]  # Those that were ready.
    tuned: list[str]


class Reloader:
    """Call `open`, then `apply` for each candidate, then `restore` and `close`. All raise LoadgenError."""

    def __init__(self, plan: Plan, warn: Callable[[str], None], allow_other_clients: bool = False) -> None:
        self._plan, self._warn, self._shared = plan, warn, allow_other_clients
        self._id = secrets.token_hex(6)
        self._saved = _Saved({}, {}, [])
        self._loaded: dict[str, Settings | None] = {}  # Of each model that a load was tried on. None is not known.
        self._pinned: set[str] = set()  # Models whose version policy would now choose other versions.
        self._controls: list[Control] = []
        self._files = ExitStack()

    async def _connect(self) -> None:
        connection = self._plan.connection
        patient = replace(connection, timeout_s=_LOAD_TIMEOUTS * connection.timeout_s)
        self._controls = [Control(each, connection.endpoints[0]) for each in (connection, patient)]
        self._control, self._loader = self._controls
        extensions = (await read_server_metadata(self._control)).get("extensions") or ()
        if lacking := sorted({"model_configuration", "model_repository", "statistics"} - set(extensions)):
            raise LoadgenError(f"loadgen tune needs Triton: this server lacks the extensions {', '.join(lacking)}.")

    async def close(self) -> None:
        self._files.close()
        for control in self._controls:
            await control.close()

    async def open(self, parameters: Callable[[list[str]], Mapping[str, list[str]]]) -> list[Tunable]:
        """Checks that the model may be reloaded, and changes nothing.

        `parameters` takes the names of the models that can be tuned, and gives the keys to be tried for each.
        """
        await self._connect()
        tree = await describe_model(self._control, self._plan.model, self._plan.version)
        await self._check_explicit_control()
        versions = await self._ready()
        self._computing = {each.name: each for each in _leaves(tree)}
        configs = {name: await self._config(name) for name in self._computing}
        for name, config in configs.items():
            self._refuse_marked(name, config)
            model_config.pbtxt_lines(config)
        others = {name: await self._config(name) for name in versions if name not in configs}
        ensembles = _dependents(list(configs), others)
        self._saved = _Saved(configs | ensembles, {name: versions[name] for name in configs | ensembles}, list(configs))
        keys = parameters(list(configs))
        await self.refuse_other_clients()
        return [
            model_config.tunable(name, config, keys.get(name, []), _least_batch_size(name, ensembles))
            for name, config in configs.items()
        ]

    async def _check_explicit_control(self) -> None:
        """Triton does not say its mode, so it is asked for a model that no repository has."""
        try:
            await self._control.load(f"loadgen-tune-{self._id}", {})
        except ControlError as error:
            if "is not allowed if polling is enabled" in error.failure.message:  # Also its words for the mode "none".
                raise LoadgenError(
                    f"{self._control.endpoint} does not let clients load models.\n"
                    "Start Triton with --model-control-mode=explicit, and --load-model='*' to load them all."
                ) from None
            if "failed to load" not in error.failure.message:
                raise LoadgenError(f"cannot use the server's load API: {error.failure.message}") from None

    async def refuse_other_clients(self) -> None:
        """Call it while none of our own requests is in flight."""
        if self._shared:
            return
        every = [await self._control.statistics(name, "") for name in self._computing]
        if not any(int(entry.get("last_inference", 0)) for entries in every for entry in entries):
            return
        readers = [
            (name, StatisticsReader([self._control], replace(tree, version=version), ()))
            for name, tree in self._computing.items()
            for version in self._saved.versions[name]
        ]
        await asyncio.sleep(0.1)  # Triton counts a request just after it has answered.
        before = [await reader.read() for _, reader in readers]
        await asyncio.sleep(_WATCH_S)
        for (name, reader), counters in zip(readers, before, strict=True):
            if requests := reader.answered(counters, await reader.read()):
                raise LoadgenError(
                    f"other clients are using model '{name}': it answered {requests:,} of their requests in "
                    f"{_WATCH_S:g} s.\nTune it on an idle server, or add --allow-other-clients."
                )

    async def _config(self, name: str) -> dict[str, Any]:
        return dict(await self._control.config(name, ""))

    async def _ready(self) -> dict[str, list[str]]:
        ready: dict[str, list[str]] = {}
        for entry in await self._control.index():
            if entry.get("state") == "READY":
                ready.setdefault(str(entry.get("name")), []).append(str(entry.get("version")))
        return {name: sorted(versions) for name, versions in ready.items()}

    def _refuse_marked(self, name: str, config: Document) -> None:
        if (run := _mark(config)) is None:
            return
        with ExitStack() as files:
            _claim(run, name, files)
        raise LoadgenError(
            f"model '{name}' still has the settings of a `loadgen tune` that was killed.\n{self._how_to_restore(name)}"
        )

    def _how_to_restore(self, name: str) -> str:
        connection = self._plan.connection
        scheme = connection.protocol + "s" * connection.endpoints[0].secure
        command = ["loadgen", "tune", "-m", name, "-u", f"{scheme}://{connection.endpoints[0]}", "--restore"]
        return f"Put its config back with: {shlex.join(command)}" + ", and your headers" * bool(connection.headers)

    async def apply(self, settings: Mapping[str, Settings]) -> None:
        """Loads each model whose settings differ. Raises CandidateError if the server will not run them."""
        for name, wanted in settings.items():
            keys = model_config.parameter_keys(wanted)
            if wanted == self._loaded.get(name, model_config.settings_of(self._saved.configs[name], keys)):
                continue
            await self._refuse_foreign_change(name)
            if not self._loaded:
                self._save()
            self._loaded[name] = None
            try:
                await _to_the_end(self._load(name, self._candidate(name, wanted)))
            except ControlError as error:
                if error.failure.cause in _NO_ANSWER:
                    raise
                raise CandidateError(f"it did not load: {_cause(error)}") from None
            self._loaded[name] = found = model_config.settings_of(await self._config(name), keys)
            if found.get(BATCHING) != wanted.get(BATCHING):
                raise CandidateError("the backend's auto-complete turns dynamic batching on again")
            if differing := [f"{key} {found.get(key)}" for key in wanted if found.get(key) != wanted[key]]:
                raise CandidateError(f"the server loaded it with {', '.join(differing)}")
        if down := sorted(self._saved.versions.keys() - (await self._ready()).keys()):
            self._loaded = dict.fromkeys(self._loaded)
            raise CandidateError(f"it leaves model '{down[0]}' unavailable")

    def _candidate(self, name: str, settings: Settings) -> dict[str, Any]:
        config = model_config.with_settings(self._saved.configs[name], settings)
        for group in config["instance_group"]:
            group["name"] = f"loadgen-tune-{self._id}-{group.get('name', '')}"
        return config

    async def _load(self, name: str, config: Document) -> None:
        """Any load reads the repository's version folders again. One that has appeared there must not take over."""
        versions = self._saved.versions[name]
        if name not in self._pinned:
            await self._loader.load(name, config)
            if (await self._ready()).get(name) == versions:
                return
            self._pinned.add(name)
        await self._loader.load(name, self._with_versions(name, config))

    def _with_versions(self, name: str, config: Document) -> Document:
        return {**config, "version_policy": {"specific": {"versions": [*map(int, self._saved.versions[name])]}}}

    async def check_still_loaded(self) -> None:
        """Call it after measuring. A restart, or a load by someone else, makes the figures those of another config."""
        for name in self._saved.tuned:
            await self._refuse_foreign_change(name, must_be_ours=name in self._loaded)

    async def _refuse_foreign_change(self, name: str, must_be_ours: bool = False) -> None:
        config = await self._config(name)
        if _mark(config) != self._id and (must_be_ours or _differences(config, self._saved.configs[name])):
            self._loaded.pop(name, None)
            raise LoadgenError(
                f"someone else has loaded model '{name}', or the server has restarted. That config is left as it is."
            )

    def _save(self) -> None:
        path = _saved_path(self._id)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Only the user may read it, since a config's parameters can hold credentials.
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(msgspec.json.encode(self._saved))
        except OSError as error:
            raise LoadgenError(
                f"cannot save the model's config in {path.parent}: {error.strerror}.\n"
                "Set XDG_STATE_HOME to a folder that you can write to."
            ) from None
        _claim(self._id, self._plan.model, self._files)

    async def restore(self) -> bool:
        """Puts back each config that was changed, and reads it again. Says whether there was one."""
        changed = bool(self._loaded)
        try:
            if changed:
                await _to_the_end(self._restore_all())
        finally:
            if not self._loaded:
                with suppress(OSError):
                    _saved_path(self._id).unlink()
        return changed

    async def _restore_all(self) -> None:
        problems = []
        for name in list(self._loaded):
            try:
                await self._restore(name)
                del self._loaded[name]
            except LoadgenError as error:
                advice = f"\n{self._how_to_restore(name)}" * (name in self._loaded)
                problems.append(f"model '{name}' is not restored: {error}{advice}")
        if problems:
            raise LoadgenError("\n".join(problems))
        if down := sorted(self._saved.versions.keys() - (await self._ready()).keys()):
            raise LoadgenError(f"the config is restored, but model '{down[0]}' is no longer ready.\nLoad it again.")

    async def _restore(self, name: str) -> None:
        original = self._saved.configs[name]
        if name in await self._ready():
            await self._refuse_foreign_change(name)
        try:
            await self._load(name, original)
        except ControlError as error:
            if error.failure.cause in _NO_ANSWER:
                raise
            if _differences(await self._config(name), original):
                await self._make_room(name)
                await asyncio.sleep(_RELEASE_S)
                await self._load(name, original)
        if name in self._pinned:
            self._warn(
                f"the repository has other versions of model '{name}' than were being served. Its version_policy now "
                f"names {', '.join(self._saved.versions[name])}, so that the same are served until its next load"
            )
        expected = self._with_versions(name, original) if name in self._pinned else original
        if differing := _differences(await self._config(name), expected):
            raise LoadgenError(f"its config reads back with another {', '.join(differing)}.")

    async def _make_room(self, name: str) -> None:
        """Triton loads the new model beside the old, which may need the memory. Instances can be dropped in place."""
        config = await self._config(name)
        await self._load(
            name, model_config.with_settings(config, model_config.settings_of(config, []) | {INSTANCES: 1})
        )

    async def recover(self) -> list[str]:
        """Restores what a killed run left changed, in place of all the other calls. Returns the models' names."""
        await self._connect()
        names = [self._plan.model]
        for name in names:
            await describe_model(self._control, name, "")
            config = await self._config(name)
            if (run := _mark(config)) is not None:
                break
            names += _steps(config)
        else:
            return []
        self._id, path = run, _claim(run, name, self._files)
        try:
            self._saved = msgspec.json.decode(path.read_bytes(), type=_Saved)
        except msgspec.DecodeError as error:
            raise LoadgenError(f"{path} is damaged: {error}.\n{_reload_from_file(name)}") from None
        marked = [each for each in self._saved.tuned if _mark(await self._config(each)) == run]
        self._loaded = dict.fromkeys(marked)
        await self.restore()
        return marked

    def config_lines(self, settings: Mapping[str, Settings]) -> dict[str, list[str]]:
        """The config.pbtxt of the model that is measured, and of each that is tuned, with these settings."""
        configs = {name: self._saved.configs[name] for name in (self._plan.model, *self._saved.tuned)}
        configs |= {name: model_config.with_settings(configs[name], own) for name, own in settings.items()}
        return {name: model_config.pbtxt_lines(config) for name, config in configs.items()}


async def _to_the_end(work: Coroutine[Any, Any, None]) -> None:
    """Triton goes on with a load whose client has left, so a cancellation waits for the load to end."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await task


def _leaves(tree: ModelTree) -> Iterator[ModelTree]:
    if not tree.steps:
        yield tree
    for step in tree.steps:
        yield from _leaves(step)


def _steps(config: Document) -> list[str]:
    return [step["model_name"] for step in config.get("ensemble_scheduling", {}).get("step", ())]


def _dependents(names: Sequence[str], configs: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """The ensembles that use these models, at any depth."""
    direct = {name: config for name, config in configs.items() if set(_steps(config)) & set(names)}
    return direct | _dependents(list(direct), configs) if direct else {}


def _least_batch_size(name: str, ensembles: Mapping[str, Document]) -> int:
    return max([1, *(int(config.get("max_batch_size", 0)) for config in ensembles.values() if name in _steps(config))])


def _differences(first: Document, second: Document) -> list[str]:
    """The names of the fields that differ. As JSON, HTTP and gRPC would give one config in two forms."""
    lines = {*model_config.pbtxt_lines(first)} ^ {*model_config.pbtxt_lines(second)}
    return sorted({line.split()[0].rstrip(":") for line in lines})


def _cause(error: ControlError) -> str:
    """Triton's reason without its preamble, and without a Python model's traceback."""
    reason = error.failure.message.strip().partition("\n")[0]
    return re.sub(r"^load failed for model '.*?': (version \d+ is at \w+ state: )?(Internal: )?", "", reason).rstrip(
        ";"
    )


def _mark(config: Document) -> str | None:
    """The id of the run that loaded this config, if it is a candidate."""
    marks = (_MARK.match(group.get("name", "")) for group in config.get("instance_group", ()))
    return next((mark[1] for mark in marks if mark), None)


def _saved_path(run: str) -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "loadgen" / f"tune-{run}.json"


def _claim(run: str, model: str, files: ExitStack) -> Path:
    """Locks a run's saved configs for as long as `files` is open. The lock ends with its process."""
    import fcntl

    path = _saved_path(run)
    try:
        fcntl.flock(files.enter_context(path.open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise LoadgenError(f"another `loadgen tune` is tuning model '{model}'.\nWait for it to end.") from None
    except OSError:
        raise LoadgenError(
            f"model '{model}' has the settings of a `loadgen tune` of another user or machine.\n"
            f"If that was killed, run it again there with --restore. {_reload_from_file(model)}"
        ) from None
    return path


def _reload_from_file(model: str) -> str:
    return f"To go back to the repository's config.pbtxt, POST to /v2/repository/models/{model}/unload and then /load."
