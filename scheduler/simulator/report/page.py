"""One self-contained HTML page for one run, or for several side by side."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from admitq.events.names import printable
from admitq.scheduler.simulator.report import charts, wording
from admitq.scheduler.simulator.report.comparison import REAL, Comparison, tables
from admitq.scheduler.simulator.report.summary import POOL, Summary, waits_by
from admitq.scheduler.simulator.result import Result

MOST_QUEUES = 40
_MOST_REASONS = 40
_MOST_ROWS = 1000


def render_report(
    title: str,
    names: list[str],
    results: list[Result],
    summaries: list[Summary],
    compared: Comparison | None = None,
) -> str:
    """`names` tells the runs apart."""
    outcomes = [
        (printable(name), wording.headline(summary), wording.never_started(summary, _MOST_REASONS))
        for name, summary in zip(names, summaries, strict=True)
    ]
    if compared and compared.real:
        names, results = [REAL, *names], [compared.real, *results]
    figures = summaries[0].queues
    queues = sorted(sorted(figures, key=lambda queue: -figures[queue].jobs)[:MOST_QUEUES])
    start, end = min(result.start for result in results), max(result.end for result in results)
    levels = [charts.levels(result, queues) for result in results]
    waits = [waits_by(result, "queue") for result in results]
    sections = [
        {
            "name": queue or "The pool",
            "use": {
                resource: charts.use_charts(
                    [run.get((queue, resource)) for run in levels], resource, start, end
                )
                for resource in sorted({name for run in levels for owner, name in run if owner == queue})
            },
            "waits": [charts.wait_counts(run.get(queue, [])) for run in waits],
        }
        for queue in dict.fromkeys([POOL, *queues])
    ]
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.render(
        title=printable(title),
        names=[printable(name) for name in names],
        outcomes=outcomes,
        measures=wording.MEASURES,
        rows=[] if compared else wording.rows(summaries),
        tables=list(tables(compared.columns, _MOST_ROWS)) if compared else [],
        remarks=wording.remarks(summaries) + (compared.notes if compared else []),
        sections=sections,
        left_out=len(figures) - len(queues),
        ticks=[wording.duration((end - start) * quarter / 4 / 1000) for quarter in range(5)],
        width=charts.WIDTH,
        height=charts.HEIGHT,
    )
