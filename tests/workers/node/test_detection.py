"""What a node finds on its machine. The cgroups are files in a folder, and nvidia-smi is a stand-in."""

import os

import psutil
import pytest

from admitq import InputError
from admitq.local.children import admitq_command
from admitq.workers.node.detection import detect_flavor, detect_resources, device_names
from support import node_jobs
from support.pool import result_of, wait_for

MEMORY = psutil.virtual_memory().total
V1 = "5:memory:/pod/box\n3:cpu,cpuacct:/pod/box\n1:name=systemd:/pod/box\n"
V2 = "0::/pod/box\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight cores, and nothing on PATH."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path


def nvidia_smi(folder, script):
    program = folder / "nvidia-smi"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)


@pytest.mark.parametrize(
    ("cgroup", "files", "cpu", "memory"),
    [
        ("", {}, 8, MEMORY),
        (V2, {"pod/box/cpu.max": "max 100000", "pod/box/memory.max": "max"}, 8, MEMORY),
        (V2, {"pod/box/cpu.max": "250000 100000", "pod/box/memory.max": "4096"}, 2.5, 4096),
        (V2, {"pod/box/cpu.max": "400000 100000", "pod/cpu.max": "100000 50000"}, 2, MEMORY),
        (V2, {"pod/box/memory.max": "max", "pod/memory.max": "8192"}, 8, 8192),
        (V2, {"pod/box/cpu.max": "6400000 100000"}, 8, MEMORY),
        ("0::/\n", {"cpu.max": "50000 100000"}, 1, MEMORY),
        (
            V1,
            {
                "cpu,cpuacct/pod/box/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/pod/box/cpu.cfs_period_us": "100000",
                "memory/pod/box/memory.limit_in_bytes": "9223372036854771712",
            },
            8,
            MEMORY,
        ),
        (  # a container sees its own cgroup as the root
            V1,
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "4096",
            },
            3,
            4096,
        ),
    ],
)
def test_the_tightest_cgroup_limit_counts(machine, cgroup, files, cpu, memory):
    for name, text in {"../../../proc/self/cgroup": cgroup, **files}.items():
        path = (machine / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text.strip() + "\n" if text else "")
    assert detect_resources(machine) == {"cpu": cpu, "memory": memory}


@pytest.mark.parametrize(
    ("visible", "names"),
    [
        (None, ["0", "1", "2", "3"]),
        ("3, 1", ["3", "1"]),
        ("1,1", ["1"]),
        ("2,7", ["2"]),
        ("2,7,3", ["2"]),
        ("-1", []),
        ("2,-1,3", ["2"]),
        ("GPU-8f2c,MIG-77aa", ["GPU-8f2c", "MIG-77aa"]),
        ("", []),
        ("NoDevFiles", []),
    ],
)
def test_a_node_offers_the_gpus_that_it_may_see(machine, monkeypatch, visible, names):
    nvidia_smi(machine, r"printf '0\n1\n2\n3\n'")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert device_names(detect_resources(machine).get("gpu", 0)) == names


def test_a_broken_driver_gives_no_gpus_and_a_warning(machine, caplog):
    nvidia_smi(machine, "echo NVIDIA-SMI has failed; exit 9")
    assert "gpu" not in detect_resources(machine)
    assert "nvidia-smi fails" in caplog.text


@pytest.mark.parametrize(
    ("visible", "named"),
    [("4,5", "only 2"), ("0,-1,1,2", "only 1"), ("", "none"), ("-1", "none"), ("NoDevFiles", "none")],
)
def test_a_node_cannot_declare_more_gpus_than_it_was_given(monkeypatch, visible, named):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(InputError, match=f"names {named}"):
        device_names(3)
    assert device_names(0) == []


@pytest.mark.parametrize("command", [["worker"], ["up", "--port", "0"]], ids=["worker", "up"])
def test_a_worker_whose_gpus_are_hidden_says_so_and_never_joins(pool, command):
    process = pool.spawn(admitq_command(*command, "--resources", "cpu=1,gpu=2"), {"CUDA_VISIBLE_DEVICES": ""})
    assert process.wait(45) == 1
    assert "CUDA_VISIBLE_DEVICES names none" in pool.log_of(process)
    assert "node_joined" not in pool.story(None)


def test_a_worker_hands_out_the_gpus_that_it_detects(pool, tmp_path):
    nvidia_smi(tmp_path, r"printf '0\n1\n2\n3\n'")
    pool.scheduler(wait=False)
    pool.spawn(
        admitq_command("worker", "--name", "n1"), {"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "3,1"}
    )
    seen = result_of(pool.queue().options(resources={"gpu": 2}).enqueue(node_jobs.look)).return_value
    assert (seen["devices"], seen["visible"]) == ([0, 1], "3,1")
    assert pool.client.nodes()["n1"].resources.keys() == {"cpu", "memory", "gpu"}


def gpus(folder, *models):
    columns = {
        "name": models,
        "index": range(len(models)),
        "uuid": [f"GPU-{n}abc" for n in range(len(models))],
    }
    cases = "".join(
        f"*={field}) printf '{''.join(f'{row}@' for row in rows)}';; " for field, rows in columns.items()
    )
    nvidia_smi(folder, f'case "$1" in {cases}esac'.replace("@", r"\n"))


@pytest.mark.parametrize(
    ("model", "flavor"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA A100-SXM4-40GB", "a100"),
        ("Tesla T4", "t4"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "rtx4070tisuper"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA RTX A6000", "rtxa6000"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx6000ada"),
        ("NVIDIA TITAN V", "titanv"),
    ],
)
def test_a_flavor_is_the_short_name_of_the_gpus(machine, model, flavor):
    gpus(machine, model, model)
    assert detect_flavor() == flavor


@pytest.mark.parametrize(("visible", "flavor", "warns"), [("1,2", "a100", True), ("GPU-0a", "t4", False)])
def test_only_visible_gpus_give_the_flavor(machine, monkeypatch, caplog, visible, flavor, warns):
    gpus(machine, "Tesla T4", "NVIDIA A100-SXM4-40GB", "NVIDIA A100 80GB PCIe")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    assert detect_flavor() == flavor
    assert ("CUDA_DEVICE_ORDER" in caplog.text) == warns


def test_a_flavor_needs_gpus_of_one_model(machine, monkeypatch):
    def refusal():
        with pytest.raises(InputError) as caught:
            detect_flavor()
        return str(caught.value)

    assert "nvidia-smi is missing" in refusal()
    nvidia_smi(machine, "exit 9")
    assert "which fails" in refusal()
    gpus(machine, "Tesla T4", "NVIDIA L4")
    assert "several models (l4, t4)" in refusal()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "hides them all" in refusal()


def test_up_gives_its_worker_the_flavor_of_the_gpus(pool, tmp_path):
    gpus(tmp_path, "Tesla T4")
    environment = {"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0"}
    pool.spawn(admitq_command("up", "--port=0", "--flavor=auto"), environment)
    (node,) = wait_for(pool.client.nodes).values()
    assert (node.flavor, node.resources["gpu"]) == ("t4", 1)
