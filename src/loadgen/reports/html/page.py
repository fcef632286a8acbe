"""One HTML file that needs no network and runs no script (-o FILE.html)."""

import shlex
from importlib.resources import files

from loadgen.reports import document, verdict, wording
from loadgen.reports.escaping import clean, one_line
from loadgen.result import Run


def page(run: Run) -> str:
    import jinja2

    from loadgen.reports.html.charts import charts

    templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    templates.filters["line"] = one_line
    machine = run.environment
    cores = wording.count(machine.cores, "core") if machine.cores else ""
    about = (machine.started_at, machine.loadgen and f"loadgen {machine.loadgen}", machine.cpu, cores)
    return templates.from_string(files(__package__).joinpath("page.html").read_text("utf-8")).render(
        model=wording.model(run),
        setting=" · ".join(wording.setting(run)),
        verdict=verdict.overall(run)[0],
        before=document.verdicts(run) + document.problems(run) + document.figures(run),
        charts=charts(run),
        after=document.details(run) + document.timers(run),
        command=clean(shlex.join(("loadgen", *run.command)), 100_000) if run.command else "",
        about=" · ".join(filter(None, about)),
    )
