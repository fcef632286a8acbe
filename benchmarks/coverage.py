"""How often the default rule's 95% intervals hold the truth, on simulated servers.

From the repository's root: python -m benchmarks.coverage [TRIALS]
"""

import sys
from functools import partial

import numpy as np

from tests.stats import simulation as sim

# A name, a server, its true figures (None takes them from a long run), and the rule's options.
POISSON = {"judge_throughput": False}
STEADY = [
    ("Independent, 5 ms ± 20%", sim.independent, sim.lognormal_truth(), {}),
    ("Independent, 5 ms ± 53%", partial(sim.independent, sigma=0.5), sim.lognormal_truth(0.5), {}),
    (
        "Independent, 1.5 s ± 2%",
        partial(sim.independent, sigma=0.02, service_s=1.5),
        sim.lognormal_truth(0.02, 1.5),
        {},
    ),
    ("Batches every 245 ms", sim.batches, sim.lognormal_truth(0.01, 0.245, 8), {}),
    ("M/M/1 at 70%, 2 ms service", sim.queue, sim.queue_truth(), POISSON),
    ("M/M/1 at 70%, 10 ms service", partial(sim.queue, service_s=0.01), sim.queue_truth(0.01), POISSON),
    ("M/M/1 at 70%, 50 ms service", partial(sim.queue, service_s=0.05), sim.queue_truth(0.05), POISSON),
    ("Twice as slow for the first 3 s", sim.cold_start, sim.lognormal_truth(0.1), {}),
    ("10% slower for the first 3 s", partial(sim.cold_start, slower=1.1), sim.lognormal_truth(0.1), {}),
    ("Ticks correlated at 0.8, ± 3%", sim.wander, None, {}),
    ("Ticks correlated at 0.8, ± 10%", partial(sim.wander, deviation=0.1), None, {}),
    ("Heavy tail (lognormal, sigma 2)", partial(sim.independent, sigma=2), sim.lognormal_truth(2), {}),
    ("200 ms stalls, 1 s apart on average", partial(sim.stalls, every_s=1), None, {}),
    ("200 ms stalls, 5 s apart on average", sim.stalls, None, {}),
    ("Phases of 10 s, 30% apart", partial(sim.phases, phase_s=10), None, {}),
]
CHANGING = [
    *((f"Drift of {rate:.1%} a second", partial(sim.drifting, per_s=rate)) for rate in (0.001, 0.005, 0.01, 0.03)),
    *((f"Phases of {each:g} s, 30% apart", partial(sim.phases, phase_s=each)) for each in (0.5, 1, 2, 3, 5, 10)),
    *((f"Phases of 2 s, {gap:.0%} apart", partial(sim.phases, slower=1 + gap)) for gap in (0.05, 0.15)),
]


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def outcome(trials, status):
    share = np.mean([each.verdict.status == status for each in trials])
    return f"{share:.0%}", f"{np.median([sim.elapsed_s(each.verdict) for each in trials]):.1f} s"


def main(count=200):
    row("Server", "Stable", "Median time", *sim.FIGURES)
    row(*["---"] * 8)
    for name, server, truth, options in STEADY:
        truth = truth or sim.long_run_truth(server)
        trials = [sim.trial(server, seed, **options) for seed in range(1000, 1000 + count)]
        shares = [sim.coverage(trials, truth, figure) for figure in sim.FIGURES]
        row(name, *outcome(trials, "stable"), *("none" if share is None else f"{share:.0%}" for share in shares))
    print()
    row("Server", "Unstable", "Median time")
    row(*["---"] * 3)
    for name, server in CHANGING:
        row(name, *outcome([sim.trial(server, seed) for seed in range(1000, 1000 + count // 4)], "unstable"))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
