"""What limits a run, the most important first."""

from loadgen.result import Finding, Run


def findings(run: Run) -> tuple[Finding, ...]:
    bound = [level.label for level in run.levels if level.client.bound]
    return (Finding("client-bound", f"loadgen's workers were at their limit at {bound[0]}."),) if bound else ()
