import json
import os
import pty
import subprocess
import sys

import pytest

JOBS = "id,queue,runs_for,cpu\na,<b>[red]x,10,1\nb,<b>[red]x,10,1\nbig,other,1,9\n"


@pytest.fixture
def simulate(tmp_path):
    (tmp_path / "jobs.csv").write_text(JOBS)
    (tmp_path / "empty.toml").touch()
    (tmp_path / "jobs.xlsx").write_bytes(b"PK\x03\x04\x14\x00\x06\x00\xb5")
    for cpu in (1, 2):
        (tmp_path / f"{cpu}.toml").write_text(f"[nodes.n]\nresources = {{ cpu = {cpu} }}\n")

    def call(*arguments, stderr=subprocess.PIPE):
        command = [sys.executable, "-m", "admitq", "simulate", *arguments]
        environment = os.environ | {"TERM": "xterm"}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True
        )

    return call


def test_json_has_the_runs_and_a_summary_and_stderr_stays_empty(simulate):
    done = simulate("jobs.csv", "--nodes", "cpu=1", "--json")
    result = json.loads(done.stdout)
    assert result["jobs"]["b"] == {
        "state": "finished",
        "runs": [{"start": 10, "end": 20, "nodes": ["n1"], "evicted_at": None}],
    }
    assert result["summary"]["pool"]["wait"] == {"mean": 5, "p50": 0, "p99": 10, "max": 10}
    assert (result["reservations"], done.stderr) == ([], "")


def test_two_configs_stand_side_by_side_and_names_stay_text(simulate, tmp_path):
    done = simulate("jobs.csv", "--config", "1.toml", "--config", "2.toml", "--report", "out.html")
    lines = [line.split() for line in done.stdout.splitlines()]
    assert ["wait", "p99", "10", "s", "0", "s"] in lines
    assert ["<b>[red]x", "jobs", "2", "2"] in lines
    assert "1 in other never started (waiting, no_node)" in done.stdout
    page = (tmp_path / "out.html").read_text()
    assert "&lt;b&gt;[red]x" in page
    assert "<b>[red]" not in page
    assert "peak 2, capacity 2" in page
    assert "//" not in page  # no address of any kind


def test_a_comparison_in_json_names_each_config(simulate):
    runs = json.loads(simulate("jobs.csv", "-c", "1.toml", "-c", "2.toml", "--json").stdout)
    assert [(run["config"], run["summary"]["end"]) for run in runs["comparison"]] == [
        ("1.toml", 20),
        ("2.toml", 10),
    ]


def test_a_workload_with_no_jobs_gives_an_empty_report(simulate, tmp_path):
    (tmp_path / "none.yaml").write_text("jobs: []")
    assert "nothing to run" in simulate("none.yaml", "--report", "out.html").stdout
    assert "nothing to run" in (tmp_path / "out.html").read_text()


def test_progress_goes_to_a_terminal_and_leaves_the_json_alone(simulate):
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        done = simulate("jobs.csv", "--nodes", "cpu=1", "--json", stderr=stderr)
        assert b"jobs started" in shown.read(65536)
    assert len(json.loads(done.stdout)["jobs"]) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["jobs.csv"], "--nodes 4:cpu=8"),
        (["absent.csv"], "No such file"),
        (["jobs.csv", "--nodes", "cpu=1", "--config", "empty.toml"], "empty.toml is empty"),
        (["jobs.csv", "--until", "1h"], "are for a pool's log"),
        (["jobs.xlsx"], "must end in"),
        (["jobs.csv", "--report", "jobs.csv"], "must end in .html"),
    ],
)
def test_a_mistake_gets_one_line(simulate, arguments, message):
    done = simulate(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr


def test_compare_sets_each_config_beside_the_real_waits_by_queue_and_user(simulate, tmp_path):
    (tmp_path / "sacct.txt").write_text(
        "JobID|User|Account|Submit|Start|Elapsed|NCPUS\n"
        "1|ada|bio|1746522000|1746522000|00:00:10|1\n"
        "2|<i>bo|geo|1746522000|1746522030|00:00:10|1\n"
        "3|ada|bio|1746522000|Unknown|00:00:00|1\n"
    )
    done = simulate("sacct.txt", "--compare", "1.toml", "2.toml", "1.toml", "--report", "out.html")
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert "user measure real 1.toml 2.toml 1.toml" in lines
    for group in ("geo", "<i>bo"):
        assert lines[lines.index(f"{group} jobs 1 1 1 1") + 1] == "wait mean 30 s 10 s 0 s 10 s"
    assert "evictions - 0 0 0" in lines
    assert done.stderr.endswith("never started: 1\n")
    page = (tmp_path / "out.html").read_text()
    assert "&lt;i&gt;bo</th><th>real</th><th>1.toml</th>" in page
    assert "Waits under real" in page

    result = json.loads(simulate("--compare", "2.toml", "2.toml", "sacct.txt", "--json").stdout)
    assert result["real"]["users"]["<i>bo"]["slowdown"] == 4
    assert result["real"]["pool"]["utilisation"] == {"cpu": 0.25}
    assert [run["summary"]["users"]["ada"]["utilisation"] for run in result["comparison"]] == [
        {"cpu": 0.5}
    ] * 2
