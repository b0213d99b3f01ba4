"""The command line as a newcomer meets it."""

import json

import pytest

from admitq.local.server import free_port
from support import jobs
from support.launch import only_line
from support.pool import LivePool, result_of, wait_for, wait_status

CONFIG = {"queues": {"team": {"quota": {"cpu": 1}, "max": {"cpu": 2}}, "parent/child": {}}}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with LivePool(tmp_path_factory.mktemp("cli")) as live:
        live.start(CONFIG, n1="cpu=4,memory=8Gi")
        yield live


def row(output, first_word):
    (found,) = (words for line in output.splitlines() if (words := line.split())[:1] == [first_word])
    return " ".join(found)


def test_status_jobs_and_nodes_show_what_runs_and_cancel_ends_it(pool, cli, tmp_path):
    gate, queue = tmp_path / "gate", pool.queue("team").options(resources={"cpu": 2})
    first, second = (queue.enqueue(jobs.hold, str(gate), job_id=name) for name in ("first", "second"))
    wait_for(lambda: jobs.starts_of(gate) and pool.client.job("second"))

    assert row(cli("status").stdout, "team") == "team 1 1 cpu=2 cpu=1 cpu=1 cpu=2"
    status = json.loads(cli("status", "--json").stdout)
    assert status["seq"] > 0
    assert {key: status["queues"]["team"][key] for key in ("waiting", "running", "used")} == {
        "waiting": 1,
        "running": 1,
        "used": {"cpu": 2},
    }
    listing = cli("jobs").stdout
    assert row(listing, "first").startswith("first team running")
    assert row(listing, "second").startswith("second team waiting")
    assert [job["id"] for job in json.loads(cli("jobs", "--state", "Waiting", "--json").stdout)] == ["second"]
    assert "raise --limit" not in cli("jobs", "--limit", "2").stdout
    cut = cli("jobs", "--limit", "1").stdout
    assert ("second" in cut, "raise --limit" in cut) == (False, True)
    assert "cpu 2/4, memory 0/8Gi" in row(cli("nodes").stdout, "n1")
    assert json.loads(cli("nodes", "--json").stdout)["n1"]["resources"] == {
        "cpu": 4,
        "memory": 8 * 2**30,
    }

    assert cli("cancel", "second").stdout == "Cancelled job second.\n"
    assert second.get_status() == "canceled"
    cli("cancel", "first")
    wait_status(first, "canceled", "stopped")
    pool.wait_idle()
    assert cli("jobs").stdout == "No job is waiting or running.\n"
    assert "has already ended" in only_line(cli("cancel", "first", check=False))


def test_apply_puts_a_file_in_force(pool, cli, tmp_path):
    file = tmp_path / "pool.yaml"
    file.write_text(json.dumps({"queues": CONFIG["queues"] | {"new": {"Max": {"memory": "1Gi"}}}}))

    assert cli("apply", str(file)).stdout == f"Applied {file}.\n"
    assert pool.client.status().queues["new"].max == {"memory": 2**30}


@pytest.mark.parametrize(
    ("command", "content", "message"),
    [
        (["apply"], "[queues.team]\nqouta = {cpu = 1}", "the nearest known one is 'quota'"),
        (["apply"], "[queues.team\n", "is not valid TOML"),
        (["apply"], "", "is empty"),
        (
            ["scheduler", "--config"],
            "[queues.team]\nquota = {cpu = 3}\nmax = {cpu = 2}",
            "above its max of 2",
        ),
    ],
)
def test_a_bad_config_gets_one_line_and_changes_nothing(pool, cli, tmp_path, command, content, message):
    file = tmp_path / "pool.toml"
    file.write_text(content)

    run = cli if command == ["apply"] else pool.cli
    line = only_line(run(*command, str(file), check=False))

    assert message in line
    assert str(file) in line
    assert pool.client.status().queues["team"].max == {"cpu": 2}


@pytest.mark.parametrize("command", ["status", "scheduler", "worker"])
def test_an_unreachable_redis_gets_one_line_without_its_password(pool, command):
    address = f"127.0.0.1:{free_port()}"

    line = only_line(pool.cli(*command.split(), "--url", f"redis://:hush@{address}", check=False))

    assert f"cannot reach Redis at {address}" in line
    assert "hush" not in line


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("submit -q team -r cpu=3 -- true", "max"),
        ("submit -q parent -- true", "parent"),
        ("cancel nobody", "nobody"),
        ("submit -r cpu -- true", "NAME=VALUE"),
        ("stauts", "status"),
        ("status --url localhost", "redis://"),
    ],
)
def test_an_impossible_request_gets_one_line(cli, command, message):
    assert message in only_line(cli(*command.split(), check=False))


def test_an_impossible_job_from_python_fails_with_the_reason(pool):
    job = pool.queue("team").options(resources={"cpu": 3}).enqueue(jobs.add, 1, 2)

    assert "max" in result_of(job).exc_string


def test_a_time_limit_is_spelt_as_in_slurm_and_jobs_shows_the_options(pool, cli):
    flags = "-r gpu=1/6 --time-limit 1-12 --max-wait 30:00 --resumable"
    program = cli("submit", *flags.split(), "--", "true").stdout.strip()
    function = pool.queue().enqueue(jobs.pid, job_timeout="12:00:00")

    (shown,) = (job for job in json.loads(cli("jobs", "--json").stdout) if job["id"] == program)
    cli("cancel", program)
    assert (shown["time_limit_ms"], shown["resources"]) == (36 * 3_600_000, {"gpu": 0.166})
    assert (shown["resumable"], shown["torchrun"]) == (True, False)
    assert pool.events(program)[0]["max_wait_ms"] == 30 * 60_000
    assert function.timeout == 12 * 3600


@pytest.mark.parametrize(
    ("memory", "hint"),
    [("16000", "is 16,000 bytes"), ("512m", "is 0.512 bytes"), ("1Gi", ""), ("64k", ""), ("2000000000", "")],
)
def test_a_tiny_bare_memory_request_gets_a_hint_and_runs(cli, memory, hint):
    said = cli("submit", "--wait", "-r", f"cpu=1,Memory={memory}", "--", "true").stderr

    assert hint in said
    assert len(said.splitlines()) == bool(hint)


def test_a_config_with_tiny_memory_gets_one_hint_and_is_applied(pool, cli, tmp_path):
    file = tmp_path / "pool.toml"
    file.write_text(
        "[queues.memory]\nmin_runtime = 00:05:00\nmax = {memory = 64}\nquota = {memory = 32}\n"
        "[nodes.n]\nresources = {slots = 1}\nlabels = {memory = '80'}"
    )

    (line,) = cli("apply", str(file)).stderr.splitlines()
    applied = pool.client.status().queues["memory"].max
    pool.client.apply(CONFIG)

    assert "queues.memory.max.memory is 64 bytes" in line
    assert "1 more" in line
    assert applied == {"memory": 64}


def test_a_worker_with_tiny_memory_gets_a_hint_and_runs(pool):
    said = pool.cli("worker", "nothing", "--burst", "--resources", "cpu=1,memory=64000").stderr

    assert "--resources memory is 64,000 bytes" in said
