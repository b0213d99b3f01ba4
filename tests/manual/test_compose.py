"""docker-compose.yml with no Docker engine: compose reads it, and its commands run as local processes."""

import json
import re
import shutil

import pytest

import admitq
from admitq.local.server import free_port, server_program
from support.launch import ROOT
from support.pool import wait_for

pytestmark = pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not on PATH")
SECRETS = {"REDIS_PASSWORD": "6f1c", "ADMITQ_WEB_TOKEN": "9d2e"}


def compose_config(launcher, secrets):
    command = ["docker-compose", "--env-file", "/dev/null", "config", "--format", "json"]
    return launcher.run(command, cwd=ROOT, env=secrets, check=False)


@pytest.fixture
def services(launcher):
    done = compose_config(launcher, SECRETS)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["services"]


@pytest.mark.parametrize("secret", SECRETS)
def test_it_refuses_to_start_without_a_secret(launcher, secret):
    done = compose_config(launcher, SECRETS | {secret: ""})

    assert done.returncode != 0
    assert secret in done.stderr


def test_nothing_is_published_beyond_loopback_or_runs_as_root_and_workers_can_scale(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 2
    assert {name: service.get("user") for name, service in services.items() if "build" not in service} == {
        "redis": "redis"
    }
    assert "\nUSER 10001\n" in (ROOT / "Dockerfile").read_text()
    assert not {"container_name", "ports", "hostname"} & services["worker"].keys()
    assert [volume["target"] for volume in services["redis"]["volumes"]] == ["/data"]
    scheduler = services["scheduler"]
    volumes = [volume["target"] for volume in scheduler["volumes"] if volume["type"] == "volume"]
    assert volumes == [scheduler["environment"]["ADMITQ_ARCHIVE"]]


@pytest.mark.skipif(not shutil.which("redis-cli"), reason="redis-cli is not on PATH")
def test_the_services_own_commands_make_a_healthy_pool_that_survives_its_leader(launcher, services):
    port = str(free_port())
    local = {
        "redis:6379": f"127.0.0.1:{port}",
        "0.0.0.0": "127.0.0.1",
        "8321": str(free_port()),
        "/var/lib/admitq": str(launcher.folder / "archive"),
    }
    text = json.dumps(services)
    for before, after in local.items():
        text = text.replace(before, after)
    services = json.loads(text)
    redis = services["redis"]
    redis["command"][0] = server_program()
    redis["command"] += ["--port", port, "--bind", "127.0.0.1", "--dir", str(launcher.folder)]
    redis["healthcheck"]["test"][2:2] = ["-p", port]

    # Each container has a loopback of its own, and these processes share one.
    health_ports = {
        name: [str(free_port()) for _ in range(service.get("deploy", {}).get("replicas", 1))]
        for name, service in services.items()
    }

    def for_each_replica(name, words):
        return [[port.join(re.split(r"\b8322\b", word)) for word in words] for port in health_ports[name]]

    def start(name):
        commands = for_each_replica(name, services[name]["command"])
        return [launcher.start(command, cwd=ROOT, env=services[name]["environment"]) for command in commands]

    def healthy(name, **env):
        commands = for_each_replica(name, services[name]["healthcheck"]["test"][1:])
        env = services[name]["environment"] | env
        return all(launcher.run(command, env=env, check=False).returncode == 0 for command in commands)

    start("redis")
    wait_for(lambda: healthy("redis"))
    assert not healthy("redis", REDISCLI_AUTH="wrong")
    assert not any(map(healthy, ("scheduler", "worker", "web")))

    schedulers, workers, _, _ = map(start, ("scheduler", "worker", "web", "producer"))
    with admitq.Client(services["worker"]["environment"]["ADMITQ_URL"]) as client:
        wait_for(lambda: len(client.nodes()) == len(workers) == 2)
        for name in ("scheduler", "worker", "web"):
            wait_for(lambda name=name: healthy(name), name)
        assert client.status().warnings == []
        assert client.status().queues["interactive"].quota == {"cpu": 3}
        wait_for(lambda: any(job.started_at for job in client.jobs()), "a job of the producer's")

        (leader,) = (one for one in schedulers if client.status().scheduler.endswith(f"-{one.pid}"))
        (standby,) = set(schedulers) - {leader}
        wait_for(lambda: "standing by" in standby.printed())
        leader.terminate()
        wait_for(lambda: (client.status().scheduler or "").endswith(f"-{standby.pid}"))
        assert client.verify().ok
    assert list(launcher.folder.glob("appendonlydir/*.aof"))
