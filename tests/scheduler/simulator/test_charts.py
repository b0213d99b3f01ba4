from admitq.scheduler.simulator.report import charts
from admitq.scheduler.simulator.report.summary import POOL
from admitq.scheduler.simulator.result import run
from admitq.scheduler.simulator.scenario import parse_scenario


def chart_of(*jobs):
    """Of one node with 4 CPUs. Each job is its CPUs, its arrival and its runtime."""
    jobs = [
        {"id": number, "resources": {"cpu": cpus}, "submit_at": at, "runs_for": lasts}
        for number, (cpus, at, lasts) in enumerate(jobs)
    ]
    result = run(parse_scenario({"nodes": {"n": {"resources": {"cpu": 4}}}, "jobs": jobs}))
    levels = charts.levels(result, [])[POOL, "cpu"]
    return charts.use_charts([levels], "cpu", result.start, result.end)[0]


def test_a_job_that_starts_as_another_ends_is_not_drawn_on_top_of_it():
    chart = chart_of((4, 0, 100.5), (3, 0, 299.5))
    assert (chart.top, chart.caption) == ("4", "peak 4, capacity 4")
    assert chart.peak == "M0,0H101V25H400V100H0Z"


def test_a_column_shows_the_mean_of_its_time_and_its_highest_use():
    chart = chart_of((2, 0, 400), (2, 10.25, 0.5))
    assert chart.mean == "M0,50H10V25H11V50H400V100H0Z"
    assert chart.peak == "M0,50H10V0H11V50H400V100H0Z"


def test_a_level_use_is_one_straight_line():
    assert chart_of((0.25, 0, 1234.567)).mean == "M0,93.8H400V100H0Z"
    assert chart_of((4, 0, 1234.567)).mean == "M0,0H400V100H0Z"


def test_a_run_that_takes_no_time_still_shows_the_capacity():
    assert chart_of((2, 0, 0)).caption == "peak 0, capacity 4"


def test_a_wait_on_a_bound_counts_up_to_that_bound():
    counts = charts.wait_counts([0, 0, 0.5, 1, 60, 60.001, 1e6])
    assert {name: count for name, count in counts.items() if count} == {
        "0": 2, "1 s": 2, "1 min": 1, "10 min": 1, "more": 1,
    }  # fmt: skip
