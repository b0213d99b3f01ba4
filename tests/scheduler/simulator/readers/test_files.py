import gzip

import pytest

from admitq.events.config_parser import config_document, parse_config
from admitq.events.documents import checked_document
from admitq.events.errors import InputError
from admitq.scheduler.simulator.scenario import parse_node_groups
from admitq.scheduler.simulator.workload import read_workload


@pytest.fixture
def saved(tmp_path):
    def save(name, text):
        data = text.encode()
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "text",
    [
        "id,submit_at,runs_for,cpu\na,0,1250.5,2\nb,90,30,0.5\n",
        "\ufeffID, Submit At, Runs-For, CPU\r\n\r\na, 0, 1250.5, 2\r\n,,,\r\nb, 90, 30, 0.5",
        "sep=;\nJobs, week 3;;;\nid;submit_at;runs_for;cpu\na;0;1.250,5;2\nb;90;30;0,5\n",
        'id,submit_at,runs_for,resources.cpu\na,0,"1,250.5",2\nb,1m30s,30 s,500m\n',
        "id\tsubmit_at\truns_for (ms)\tresources\na\t0\t1250500\tcpu=2\nb\t0:01:30\t30000\tcpu=0.5\n",
        "id,submit_at,runs_for,cpu\na,2025-01-31T23:59:00Z,0:20:50.5,2\nb,2025-02-01 01:00:30+01:00,30,.5\n",
        "id,submit_at,runs_for,cpu\na,31.01.2025 23:59,1250.5,2\nb,01.02.2025 00:00:30,30,0.5\n",
        "id,submit_at,runs_for,cpu\na,1/31/25 11:59 PM,1250.5,2\nb,2/1/25 12:00:30 AM,30,0.5\n",
        'id,submit_at,runs_for,cpu\na,"Jan 31, 2025 23:59",1250.5,2\nb,1 February 2025 0:00:30,30,0.5\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(saved, text):
    jobs = read_workload(saved("jobs.csv", text)).jobs
    assert [(job.id, job.submit_at, job.runs_for, job.options.resources) for job in jobs] == [
        ("a", 0, 1_250_500, {"cpu": 2}),
        ("b", 90_000, 30_000, {"cpu": 0.5}),
    ]


def test_other_column_names_are_mapped_with_their_units(saved):
    path = saved("pods.csv.gz", "took,milli,mib,model,preemptible,owner\n5,1500,2,a100,No,x\n")
    scenario = read_workload(path, ["runs_for=took", "cpu=milli:m", "memory=mib:Mi", "labels.gpu=model"])
    (job,) = scenario.jobs
    assert (job.id, job.runs_for, job.options.preemptible) == ("1", 5000, False)
    assert (job.options.resources, job.options.labels) == ({"cpu": 1.5, "memory": 2**21}, {"gpu": "a100"})
    assert "Columns not read: owner." in scenario.notes[0]


def test_a_label_keeps_its_case_unless_the_whole_header_is_in_capitals(saved):
    (job,) = read_workload(saved("jobs.csv", "LABELS.ZONE,labels.gpuType\neast,A100\n")).jobs
    assert job.options.labels == {"zone": "east", "gpuType": "A100"}


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("", [], "it is empty"),
        ("job,duration\na,1\n", [], "--column runs_for=COLUMN"),
        ("id,runs_for\na,1\n", ["gpu=gpus"], "no column 'gpus'"),
        ("id,runs_for\na,1\n", ["run_for=x"], "nearest known one is 'runs_for'"),
        ("id,cpu,resources.cpu\na,1,2\n", [], "two columns give resources.cpu"),
        ("id,runs_for\na,1,5\n", [], "line 2 has 3 cells"),
        ("id,runs_for\na,1\nb,soon\n", [], r"line 3 \(b\): runs_for is 'soon'"),
        ('id,runs_for,note\na,1,"open\nb,2,x\n', [], "unclosed quote"),
        ("id,runs_for\na,1\nTotal,1\n", [], "row of totals"),
        ("id;runs_for\na;3.600\n", [], "fraction or thousands"),
        ("id,submit_at\na,01/02/2025\n", [], "day or its month first"),
        ("id,submit_at\na,2025-02-30\n", [], "cannot read the date"),
        ("id,submit_at\na,2025-01-02\nb,5\n", [], "use one kind"),
        ("id,submit_at\na,2025-01-02T00:00Z\nb,2025-01-02T00:00\n", [], "no time zone"),
        ("id,submit_at\na,08:30\n", [], "line 2, column submit_at: '08:30' may be"),
        ("id,submit_at\na,2025-03\n", [], "'2025-03' may be"),
        ("id,runs_for (h)\na,1:30\n", [], "'1:30' may be"),
        ("id,submit_at\na,45687.375\n", [], "day numbers"),
    ],
)
def test_a_table_that_is_wrong_or_ambiguous_is_refused_with_the_cause(saved, text, columns, message):
    with pytest.raises(InputError, match=message):
        read_workload(saved("jobs.csv", text), columns)


def test_a_table_takes_slurms_short_spellings_of_a_duration(saved):
    [job] = read_workload(saved("jobs.csv", "id,runs_for,time_limit\na,1:30,1-12\n")).jobs
    assert (job.runs_for, job.time_limit) == (90_000, 36 * 3_600_000)


SWF = """; MaxProcs: 64
 7  0 -1  50  4 -1 -1  8 100 -1 1 1 1 -1 -1 -1 -1 -1
 8  5 -1 500  2 -1 -1 -1  60 -1 1 1 1 -1 -1 -1 -1 -1
 9  9 -1  20  1 -1 -1  1  -1 -1 1 1 1 -1 -1 -1 -1 -1

10  9 -1   0  1 -1 -1  1  60 -1 1 1 1 -1 -1 -1 -1 -1
11  9 -1  20 -1 -1 -1 -1  60 -1 1 1 1 -1 -1 -1 -1 -1
"""


@pytest.mark.parametrize("name", ["trace.swf", "TRACE.SWF.gz"])
def test_swf_gives_sizes_limits_a_node_and_the_skipped_rows(saved, name):
    scenario = read_workload(saved(name, SWF))
    assert [
        (job.id, job.options.resources["cpu"], job.runs_for, job.time_limit) for job in scenario.jobs
    ] == [
        ("7", 8, 50_000, 100_000),
        ("8", 2, 60_000, 60_000),
        ("9", 1, 20_000, None),
    ]
    assert [node.spec.resources for node in scenario.nodes] == [{"cpu": 64}]
    assert scenario.skipped == {"no runtime": 1, "no size": 1}


def test_a_damaged_trace_is_refused(saved):
    with pytest.raises(InputError, match="line 8: a row is 18 numbers"):
        read_workload(saved("trace.swf", SWF + "12 9 -1\n"))
    torn = saved("trace.swf.gz", SWF)
    torn.write_bytes(torn.read_bytes()[:-9])
    with pytest.raises(InputError, match="not a whole gzip file"):
        read_workload(torn)


def test_node_groups_are_numbered_in_order():
    nodes = parse_node_groups(["2:gpu=8, cpu=64", "memory=1Ki"])
    assert [(node.name, node.spec.resources) for node in nodes] == [
        ("n1", {"cpu": 64, "gpu": 8}),
        ("n2", {"cpu": 64, "gpu": 8}),
        ("n3", {"memory": 1024}),
    ]


@pytest.mark.parametrize(
    "group", ["4", "4x cpu=8", "4*cpu=8", "4 cpu=8", "0:cpu=1", "cpu=1,cpu=2", "999999999:cpu=1", "cpu=lots"]
)
def test_a_bad_node_group_is_refused(group):
    with pytest.raises(InputError):
        parse_node_groups([group])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pool.yaml", "queues:\n  a: {weight: 1}\n  a: {weight: 2}\n"),
        ("pool.json", '{"queues": {"a": {"weight": 1}, "a": {"weight": 2}}}'),
        ("pool.toml", "[queues.a]\n[queues.a]\n"),
    ],
)
def test_a_key_given_twice_is_refused(saved, name, text):
    with pytest.raises(InputError, match=r"'a'.*(twice|again)"):
        checked_document(saved(name, text))


def test_yaml_keeps_names_as_typed_and_may_override_a_merged_key(saved):
    text = """
queues:
  no: &base {weight: 2, max: {cpu: 1_000}}
  010: {<<: *base, weight: 010}
nodes:
  n: {resources: {cpu: 1.50}, labels: {cuda: 12.10, built: 2025-01-31}}
"""
    config = parse_config(checked_document(saved("pool.yaml", text)))
    assert {name: (queue.weight, queue.max) for name, queue in config.queues.items()} == {
        "no": (2, {"cpu": 1000}),
        "010": (10, {"cpu": 1000}),
    }
    assert config.nodes["n"].resources == {"cpu": 1.5}
    assert config.nodes["n"].labels == {"built": "2025-01-31", "cuda": "12.10"}


def test_a_config_written_back_parses_to_itself():
    config = parse_config(
        {
            "pool": {"rate": "20/min", "adopt": ["a*"], "preempt_to_borrow": 3, "half_life": "1500ms"},
            "queues": {"a": {"rate": "never", "reserve_after": "never"}, "a/*": {"max": {"gpu": 0.5}}},
            "nodes": {"llm": {"resources": {"slots": 4}, "labels": {"m": "x"}, "queues": ["a"]}},
        }
    )
    assert parse_config(config_document(config)) == config
