# ruff: noqa: E501
import gzip

import pytest

from admitq.events.errors import InputError
from admitq.scheduler.simulator.scenario import NEVER_STARTED, RealRun
from admitq.scheduler.simulator.sizing import nodes_for_peak
from admitq.scheduler.simulator.workload import read_workload

GI = 2**30
DAY = "2025-05-06T"
SACCT = f"""\
JobID|JobName|User|Account|Partition|Submit|Start|End|Elapsed|Timelimit|State|NNodes|AllocTRES
1|a "b|ada|bio|gpu|{DAY}09:00:00|{DAY}09:01:00|{DAY}09:11:00|00:10:00|1-00:00:00|FAILED|4|cpu=8,gres/gpu=6,mem=6G
1.batch|batch||bio||{DAY}09:01:00|{DAY}09:01:00|{DAY}09:11:00|00:10:00||FAILED|1|cpu=2
2_1|b|bo||cpu|{DAY}09:00:30|{DAY}09:00:30|{DAY}09:00:40|00:00:10|Partition_Limit|REQUEUED|1|cpu=1
2_1|b|bo||cpu|{DAY}09:00:40|{DAY}09:02:00|Unknown|00:00:20|UNLIMITED|RUNNING|1|cpu=1
2_[2-9%2]|b|bo||cpu|{DAY}08:00:00|Unknown|Unknown|00:00:00|UNLIMITED|PENDING|1|
3|c|bo||cpu|{DAY}09:00:00|{DAY}09:05:00|{DAY}09:05:00|00:00:00|UNLIMITED|CANCELLED by 7|1|
"""
PODS = """\
name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time,scheduled_time
a,1500,1024,1,250,,100,190,130
b,1000,0,2,1000,,120,150,
"""


@pytest.fixture
def read(tmp_path):
    def saved(data, name="history"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_workload(tmp_path / name)

    return saved


def fixed_width(widths, *rows):
    def line(cells):
        cut = (c if len(c) <= w else c[: w - 1] + b"+" for c, w in zip(cells, widths, strict=True))
        return b" ".join(cell.rjust(width) for cell, width in zip(cut, widths, strict=True)) + b" \n"

    header, *body = (row.encode().split(b"|") for row in rows)
    return b"".join(map(line, [header, [b"-" * width for width in widths], *body]))


def test_sacct_gives_a_job_for_each_allocation_that_ran(read):
    scenario = read(SACCT)
    assert [(j.id, j.queue, j.user, j.submit_at, j.runs_for, j.time_limit) for j in scenario.jobs] == [
        ("1", "bio", "ada", 0, 600_000, 86_400_000),
        ("2_1", "cpu", "bo", 30_000, 10_000, None),
        ("2_1#2", "cpu", "bo", 40_000, 20_000, None),
    ]
    gang = scenario.jobs[0]
    assert (gang.options.name, gang.options.members, gang.real) == ('a "b', 4, (RealRun(60_000, 660_000),))
    assert gang.options.resources == {"cpu": 2, "gpu": 2, "memory": 1.5 * GI}
    assert (scenario.skipped, scenario.warnings) == ({NEVER_STARTED: 2}, [])


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("may.json", SACCT.replace("\n", "|\r\n")),
        ("may.csv", "May\n\n" + SACCT.replace("|", ";")),
        ("may.txt.gz", gzip.compress(SACCT.encode())),
        ("may.txt", gzip.compress(SACCT.encode())),
        ("joined.txt", SACCT + "sacct: warning: late\n" + SACCT),
        ("spelt.txt", SACCT.replace(DAY, "6 May 2025 ")),
        ("wide.txt", fixed_width([20] * 12 + [40], *SACCT.splitlines())),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_sacct_reads_the_same_however_it_was_saved(read, name, data):
    assert read(data, name).jobs == read(SACCT).jobs


@pytest.mark.parametrize("name", ["x|y|z", '"open', "#1"])
def test_a_name_is_taken_as_it_stands(read, name):
    scenario = read(f"JobName|JobID|Submit|Elapsed\n{name}|7|{DAY}09:00:00|00:00:05\n")
    assert [(job.id, job.options.name) for job in scenario.jobs] == [("7", name)]


@pytest.mark.parametrize(
    ("cells", "each"),
    [
        ("cpu=4,gres/gpu:a=2,gres/gpu:b=2,gres/gpumem=80G|cpu=2|9|9G", {"cpu": 2, "gpu": 2}),
        ("|cpu=2,gres/gpu:a=2,gres/gpu=2,mem=0.50T|9|9G", {"cpu": 1, "gpu": 1, "memory": 256 * GI}),
        ("cpu=4,gres/gpu=1+|cpu=2,gres/gpu=16|9|9G", {"cpu": 2, "gpu": 8}),
        ("billing=4+||8|1Gc", {"cpu": 4, "memory": 4 * GI}),
        ("||8|3Gn", {"cpu": 4, "memory": 3 * GI}),
        ("||2K|2048", {"cpu": 1024, "memory": GI}),
        ("||8|0?", {"cpu": 4}),
    ],
)
def test_each_member_gets_its_part_of_the_best_source(read, cells, each):
    header = "JobID|Submit|ElapsedRaw|NNodes|AllocTRES|ReqTRES|NCPUS|ReqMem"
    scenario = read(f"{header}\n1|1746522000|5|2|{cells}\n")
    assert scenario.jobs[0].options.resources == each
    assert any("AllocTRES" in warning for warning in scenario.warnings) == ("+" in cells)


def test_cells_that_a_fixed_width_cuts_lose_no_job_and_add_none(read):
    times = f"{DAY}09:00:00|{DAY}09:00:00|2025-05-17T09:00:07|11-00:00:07"
    scenario = read(
        fixed_width(
            [12, 10, 9, 19, 19, 19, 10, 10, 5],
            "JobID|JobName|User|Submit|Start|End|Elapsed|Timelimit|NCPUS",
            f"123456789_100|größe|ada|{times}|14-00:00:00|1",
            f"123456789_100.batch|batch||{times}||1",
            f"123456789_101|größe|ada|{times}|Partition_Limit|1",
        )
    )
    assert [(job.options.name, job.runs_for, job.time_limit) for job in scenario.jobs] == [
        ("größe", 950_407_000, 14 * 86_400_000),
        ("größe", 950_407_000, None),
    ]
    assert "JobID" in scenario.warnings[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("JobID|JobName|AllocCPUS|State\n1|a|1|COMPLETED\n", "no Submit and no Elapsed; make it with: sacct"),
        (SACCT + "4|torn|ada", "line 8: it has 3 cells"),
        (SACCT.replace("mem=6G", "mem=lots"), "line 2: AllocTRES's mem is 'lots'"),
        (SACCT.partition("\n")[2], "from sacct, with its header"),
        (PODS.replace("creation_time", "born"), "has no creation_time"),
        (PODS.replace("1500", "many"), "line 2: cpu_milli is 'many'"),
    ],
    ids=range(6),
)
def test_a_history_that_cannot_be_read_says_why(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_table_of_our_own_may_carry_columns_of_sacct(read):
    assert read("JobID,State,runs_for\n1.5,x,3\n", "jobs.csv").jobs[0].runs_for == 3000


@pytest.mark.parametrize(
    "text",
    [
        PODS,
        PODS.replace("_", " ").title().replace("A,", "a,"),
        PODS.replace("\na,", "\n,m,MiB,-,m,,s,s,s\na,"),
    ],
    ids=["plain", "respelt", "units"],
)
def test_a_pod_runs_from_its_scheduling_to_its_deletion(read, text):
    scenario = read(text, "pods.csv")
    (pod,) = scenario.jobs
    assert (pod.id, pod.submit_at, pod.runs_for, pod.real[0].start) == ("a", 100_000, 60_000, 130_000)
    assert pod.options.resources == {"cpu": 1.5, "gpu": 0.25, "memory": GI}
    assert scenario.skipped == {NEVER_STARTED: 1}


@pytest.mark.parametrize(("header", "cpus"), [("", 4), ("; MaxProcs: 16\n", 16)])
def test_swf_gives_users_programs_and_real_waits_on_maxprocs_or_else_maxnodes(read, header, cpus):
    rows = "1 5 7 9 2 -1 -1 2 60 -1 1 3 1 8 1 -1 -1 -1\n2 5 -1 9 2 -1 -1 2 60 -1 1 -1 1 -1 1 -1 -1 -1\n"
    scenario = read(f"{header}; MaxNodes: 4\n{rows}", "log.swf")
    assert scenario.nodes[0].spec.resources == {"cpu": cpus}
    assert [(job.user, job.options.name or None, job.real) for job in scenario.jobs] == [
        ("3", "8", (RealRun(12_000, 21_000),)),
        (None, None, ()),
    ]


def test_the_nodes_that_are_suggested_add_up_to_the_busiest_moment(read):
    twice = SACCT + SACCT.splitlines()[1].replace("1|", "9|", 1)
    assert nodes_for_peak(read(twice).jobs) == ["1:cpu=1", "8:cpu=2,gpu=2,memory=2Gi"]
