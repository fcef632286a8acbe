"""One HTML file that needs no network and runs no script (-o FILE.html)."""

from importlib.resources import files

from loadgen.reports.document import document
from loadgen.reports.escaping import clean, one_line
from loadgen.result import Run


def page(run: Run) -> str:
    # Imported here, since a run that writes no page should not wait for them.
    import jinja2

    from loadgen.reports.html.charts import charts

    templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    templates.filters |= {"line": one_line, "clean": clean}
    template = templates.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(report=document(run), charts=charts(run))
