"""Runs a search on a server: loads each candidate, holds its levels with one set of workers, and restores the model."""

import asyncio
import math
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from loadgen.analysis.doubts import doubts
from loadgen.analysis.figures import samples_for
from loadgen.analysis.gates import passes, room, too_many_errors
from loadgen.errors import BrokenReplyError, LoadgenError
from loadgen.load.clock import Clock
from loadgen.load.spool import Rows
from loadgen.plan import Measurement, Plan
from loadgen.reports.tuning import name as candidate_name
from loadgen.result import Level, Run, Settings, Trial
from loadgen.run.capacity import find_capacity
from loadgen.run.record import Observer
from loadgen.run.runner import Runner
from loadgen.run.tune.search import Order, OutOfTimeError, Search
from loadgen.run.tune.space import Choice, Space, choices_by_model
from loadgen.stats.stabilizers import GATE_S
from loadgen.targets.kserve.control import ControlError
from loadgen.targets.kserve.model_config import parameter_keys
from loadgen.targets.kserve.reloading import CandidateError, Reloader

_LEVEL_S, _RATE_LEVEL_S = 1.0, 1.5
_TAIL_SHARE = 0.3  # A short level holds this share of the samples that the SLO's percentile needs, if time allows.
_LONGEST_LEVEL = 1 / 60  # Of the budget.
_LOWEST_RATE = 1 / 16  # Of the peak throughput.
_RUNG = 1.05  # Of the capacity search.
_QUEUED_SHARE = 0.3  # A server whose requests spend this share of their time in its queues is full.
_CROWD = 100  # With fewer in flight, latency can rise well before the throughput stops rising.
_LEAST_REQUESTS = 5  # A level lasts until so many have ended, however low its rate.


class Tuner(Runner):
    """`on_trial` hears of the run after each trial. The observer hears only of its beginning and its warnings."""

    def __init__(
        self,
        plan: Plan,
        reloader: Reloader,
        choices: Sequence[Choice],
        budget_s: float,
        observer: Observer,
        on_trial: Callable[[Run], None],
        command: Sequence[str] = (),
        clock: Clock | None = None,
    ) -> None:
        super().__init__({None: plan}, observer, command=command, clock=clock)
        self._plan, self._reloader, self._choices, self._budget_s = plan, reloader, choices, budget_s
        self._on_trial, self._dither = on_trial, random.Random(plan.seed).random
        self._search: Search | None = None
        self._levels: list[Level] = []  # Of the trial under way.
        self._first_loads: dict[frozenset[object], float] = {}  # By candidate: less would not fill it.
        self._deadline_s = math.inf
        self._restored: bool | None = None
        self._began_ns = self._clock.now_ns()
        self._ended_ns: int | None = None

    def _elapsed_s(self) -> float:
        return ((self._ended_ns or self._clock.now_ns()) - self._began_ns) / 1e9

    @property
    def run(self) -> Run | None:
        if (run := super().run) is None or self._search is None:
            return None
        tuning = replace(self._search.tuning, restored=self._restored, duration_s=self._elapsed_s())
        if tuning.outcome == "better":
            before, after = self._reloader.config_lines({}), self.recommended()
            lines = {name: _changed_lines(before[name], after[name]) for name in before}
            tuning = replace(tuning, changed_lines={name: own for name, own in lines.items() if own})
        return replace(run, levels=(), tuning=tuning)

    def recommended(self) -> dict[str, list[str]]:
        """The lines of config.pbtxt for the model, and for each of its steps."""
        assert self._search is not None
        tuning = self._search.tuning
        better = tuning.finalist if tuning.outcome == "better" else None
        return self._reloader.config_lines(self._space.by_model(better) if better else {})

    async def measure(self) -> None:
        """Whatever ends it, the model gets its config back. Raises LoadgenError."""
        errors = []
        try:
            self._tunables = await self._reloader.open(self._parameters)
            self._make_space()  # To refuse a bad --try before any request is sent.
            await super().measure()
        except LoadgenError as error:
            errors.append(error)
        finally:
            try:
                self._restored = await self._reloader.restore() or None
            except LoadgenError as error:
                self._restored = False
                errors.append(error)
            await self._reloader.close()
            self._ended_ns = self._clock.now_ns()
        if errors:
            errors[0].args = (self._record.hide("\n".join(map(str, errors))),)  # Its type decides the exit code.
            raise errors[0]

    def _parameters(self, models: list[str]) -> dict[str, list[str]]:
        chosen = choices_by_model(self._choices, models)
        return {model: parameter_keys(dict.fromkeys(names, "")) for model, names in chosen.items()}

    def _make_space(self) -> Space:
        return Space(self._plan.model, self._tunables, self._choices, self._plan.data.batch_size)

    async def _choose_levels(self) -> None:
        def report() -> None:
            assert self.run is not None
            self._on_trial(self.run)

        model = self._models[None]
        model.checked = False  # So each level checks its first reply: other settings may break the model's answers.
        self._plan = model.plan  # A recording sets the batch size.
        self._space = self._make_space()
        self._search = Search(self._plan, self._space, self._budget_s, self._trial, report)
        await self._search.run()

    def _keep(self, measured: list[tuple[Level, Rows]]) -> None:
        """Once the search has begun, a level that fails ends only its trial."""
        if self._search is None:
            level = measured[0][0]
            raise LoadgenError(f"the present config cannot be measured: {level.reason}")
        self._record.update(levels=(measured[0][0],))  # For `_try` to amend.

    def _note_interruption(self) -> None:
        """Called as the measuring ends. The levels are in the trials, so the run has none to be marked or judged."""
        if self._record.run is not None:
            self._record.update(levels=())

    async def _trial(self, order: Order) -> Trial:
        assert self._search is not None
        try:
            return await self._load_and_measure(order)
        except ControlError as error:  # The candidate may be what brought the server down.
            raise LoadgenError(f"while trying {candidate_name(self._search.tuning, order.settings)}: {error}") from None

    async def _load_and_measure(self, order: Order) -> Trial:
        began_s, self._levels, self._deadline_s = self._elapsed_s(), [], order.deadline_s
        served = paced = error = None
        self._check_time(0)
        try:
            await self._reloader.apply(self._space.by_model(order.settings))
            if order.stage == "proof":
                served = await self._proven_capacity(order)
            else:
                served = await self._saturated(order.settings, _LEVEL_S * order.effort)
                if self._plan.load.slo:
                    served = await self._estimated_capacity(order, served)
                elif order.paced_rate:
                    paced = await self._paced(order.paced_rate, _LEVEL_S * order.effort)
        except (CandidateError, BrokenReplyError) as failure:
            served, error = None, self._record.hide(str(failure).partition("\n")[0].rstrip("."))
        if self._levels:
            await self._reloader.check_still_loaded()
        if any(level.server and level.server.doubt for level in self._levels):
            await self._models[None].outwait_backlog()
            await self._reloader.refuse_other_clients()
        places = (None if level is None else self._levels.index(level) for level in (served, paced))
        trial = Trial(order.settings, order.stage, tuple(self._levels), error=error)
        return replace(trial, served_at=next(places), paced_at=next(places), duration_s=self._elapsed_s() - began_s)

    def _check_time(self, needed_s: float) -> None:
        _stop_if_cancelled()
        if self._elapsed_s() + needed_s > self._deadline_s:
            raise OutOfTimeError

    def _note(self, level: Level) -> Level:
        """Raises CandidateError for a level whose requests failed."""
        self._levels.append(level)
        _stop_if_cancelled()
        if fault := self._models[None].pool.fault:
            raise LoadgenError(fault)
        if level.status == "failed" or not (level.requests or level.errors):
            raise CandidateError(level.reason or "no request succeeded")
        if too_many_errors(self._plan, level) or not level.requests:
            sample = next(iter(level.error_samples.values()), "").strip().partition("\n")[0]
            raise CandidateError(f"{sum(level.errors.values()):,} of {level.attempts:,} requests failed: {sample}")
        return level

    async def _short_level(self, load: float, seconds: float, closed: bool) -> Level:
        """It is held once more, for longer, if it was still warming up or loadgen was held up."""
        model = self._models[None]
        blank = replace(self._unmeasured(None, 0, load, closed=True), concurrency=None, rate=load)
        blank = replace(blank, concurrency=int(load), rate=None) if closed else blank
        for length_s in (seconds, 2 * seconds):
            self._check_time(length_s if closed else max(length_s, _LEAST_REQUESTS / load))
            measurement = replace(model.plan.measurement, rule="duration", duration_s=length_s)
            plan = replace(model.plan, measurement=measurement)
            plan = replace(plan, load=replace(plan.load, slo=())) if closed else plan
            self._searched += 1
            level = self._note(await self._hold([blank], plan))
            if not (closed and level.status == "unstable") and not doubts(plan, level):
                break
        return level

    async def _paced(self, rate: float, seconds: float) -> Level:
        """Long enough for the samples that --percentile needs, after a warm-up, if time allows."""
        needed_s = min(1.5 * samples_for(self._plan.statistic) / rate, _LONGEST_LEVEL * self._budget_s)
        return await self._short_level(rate, max(seconds, needed_s), closed=False)

    async def _saturated(self, settings: Settings, seconds: float) -> Level:
        """A closed loop with a batch running and another waiting at each instance.

        The load rises until requests queue or more stops helping, since an instance may work on many at once.
        Otherwise a candidate with more instances would gain merely by being sent more.
        """
        key, most = frozenset(settings.items()), self._plan.load.max_in_flight
        if self._plan.transport.shared_memory != "none" or self._plan.sequences.end_id:
            most = self._models[None].most_slots  # The regions and ids have room for no more.
        first = self._first_loads.get(key, 2 * self._space.requests_at_once(settings))
        level = await self._short_level(min(first, most), seconds, closed=True)
        while level.load < most and not _is_queueing(level):
            self._first_loads[key] = level.load
            lighter, level = level, await self._short_level(min(4 * level.load, most), seconds, closed=True)
            if level.throughput.value < (1 + self._plan.gates.tolerance) * lighter.throughput.value:
                return lighter
            if level.load >= _CROWD and _mean_us(lighter) <= (1 - _QUEUED_SHARE) * _mean_us(level):
                break  # They wait inside the model.
        return level

    def _samples(self) -> int:
        return max(samples_for(limit.statistic) for limit in self._plan.load.slo)

    async def _estimated_capacity(self, order: Order, saturated: Level) -> Level | None:
        """The capacity search on short levels. They are too short for intervals, so their bare figures steer it."""
        batch_size, held = self._plan.data.inferences, dict[float, Level]()

        async def hold(rate: float) -> Level:
            if rate not in held:
                seconds = min(_TAIL_SHARE * self._samples() / rate, _LONGEST_LEVEL * self._budget_s)
                held[rate] = await self._short_level(rate, order.effort * max(seconds, _RATE_LEVEL_S), closed=False)
            level = held[rate]
            answered = level.status != "overloaded" and not (level.ledger and level.ledger.unanswered)
            if answered and (room(self._plan.load, level) or 0) > 1:
                return replace(level, status="stable", within_limit=True)
            return replace(level, status="overloaded" if level.status == "overloaded" else "unstable")

        async def between(start: float, end: float) -> float | None:
            return await find_capacity(replace(self._plan.load, start=start, end=end), hold, self._closed_loop)

        # Rungs in the same places each time would make the trials agree more closely than a rung is wide.
        shift = batch_size * _RUNG ** self._dither()
        highest = _rounded(saturated.throughput.value / shift)
        lowest = _rounded(order.least / batch_size) if order.least else _rounded(_LOWEST_RATE * highest)
        if lowest > highest:
            return None
        first = max(lowest, min(highest, _rounded(order.expected * _RUNG**2 / shift)))
        if passes(await hold(first)):
            return held[await between(first, highest) or first]
        if order.is_new and not passes(await hold(lowest)):
            return None
        return None if (rate := await between(lowest, first)) is None else held[rate]

    async def _proven_capacity(self, order: Order) -> Level | None:
        """The capacity search as `loadgen --slo` runs it. If the time runs out, the highest load that has passed."""
        model, batch_size = self._models[None], self._plan.data.inferences
        await self._saturated(order.settings, _LEVEL_S)  # Warms up the new instances.
        self._proven_rate, self._proof_concurrency = 0.0, 0
        latest: dict[float, Level] = {}

        async def hold(rate: float) -> Level:
            needed_s = max(GATE_S, self._samples() / rate)
            self._check_time(needed_s)
            longest_s = min(max(Measurement.max_duration_s / 2, 1.5 * needed_s), self._deadline_s - self._elapsed_s())
            model.target.plan = replace(
                model.plan, measurement=replace(model.plan.measurement, max_duration_s=longest_s)
            )
            latest[rate] = self._note(await self._try(rate))
            return latest[rate]

        # A level passes only if its whole interval does, which takes some room under the estimate.
        highest = _rounded(max(order.least, order.expected / _RUNG) / batch_size)
        lowest = highest if order.least else _rounded(_LOWEST_RATE * highest)
        with suppress(OutOfTimeError):
            await find_capacity(replace(self._plan.load, start=lowest, end=highest), hold, self._closed_loop)
        if not latest:
            raise OutOfTimeError
        return max(filter(passes, latest.values()), key=lambda level: level.load, default=None)


def _is_queueing(level: Level) -> bool:
    queue_us = (level.server and level.server.queue_us) or 0
    return queue_us >= _QUEUED_SHARE * _mean_us(level)


def _mean_us(level: Level) -> float:
    return level.latency_us["mean"].value


def _stop_if_cancelled() -> None:
    """A level or a load that is cancelled ends in good order, and does not raise."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")


def _changed_lines(before: list[str], after: list[str]) -> tuple[str, ...]:
    removed = [f"- {line}" for line in before if line not in after]
    return (*removed, *(f"+ {line}" for line in after if line not in before))
