import json
import subprocess
import tomllib

import pytest
import yaml

from admitq import InputError
from admitq.events.documents import checked_document
from admitq.importers import import_files
from admitq.local.children import admitq_command


def kueue(kind, name, *flavors, **spec):
    """A flavor is its name, and each resource's nominal quota with its borrowing and lending limits."""
    keys = ("nominalQuota", "borrowingLimit", "lendingLimit")
    listed = [
        {
            "name": flavor,
            "resources": [{"name": r, **dict(zip(keys, q, strict=False))} for r, q in its.items()],
        }
        for flavor, its in flavors
    ]
    spec["resourceGroups"] = [{"coveredResources": ["x"], "flavors": listed}]
    return {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": kind, "metadata": {"name": name}, "spec": spec}


def volcano(name, **spec):
    group = "scheduling.volcano.sh/v1beta1"
    return {
        "apiVersion": group,
        "kind": "Queue",
        "metadata": {"name": name},
        "spec": spec,
        "status": {"a": 1},
    }


@pytest.fixture
def convert(tmp_path):
    def run(*documents):
        (path := tmp_path / "theirs.yaml").write_text(yaml.safe_dump_all([None, *documents]))
        text, remarks = import_files([path])
        return tomllib.loads(text), remarks

    return run


def test_kueues_limits_count_from_the_quota_and_nothing_is_lent_beyond_a_tree(convert):
    config, remarks = convert(
        kueue("ClusterQueue", "a", ("f", {"cpu": ("1500m", 0), "memory": ("1Gi", "512Mi", 0)}), cohort="low"),
        kueue("ClusterQueue", "b", ("f", {"cpu": (2, None, 5)}), cohortName="top"),
        kueue("Cohort", "low", ("f", {"cpu": (1, 1, 2)}), parentName="top", fairSharing={"weight": "250m"}),
        kueue("ClusterQueue", "alone", ("f", {"cpu": (3, 9)})),
    )
    assert config["queues"] == {
        "alone": {"quota": {"cpu": 3}, "max": {"cpu": 3, "memory": 0}, "reclaim": "never"},
        "top": {"max": {"cpu": 4.5, "memory": "1Gi"}},
        "top/b": {"quota": {"cpu": 2}, "max": {"memory": 0}, "reclaim": "never"},
        "top/low": {
            "quota": {"cpu": 2.5, "memory": "1Gi"},
            "keep": {"cpu": 0.5},
            "max": {"cpu": 3.5},
            "weight": 0.25,
        },
        "top/low/a": {
            "quota": {"cpu": 1.5, "memory": "1Gi"},
            "keep": {"memory": "1Gi"},
            "max": {"cpu": 1.5, "memory": "1536Mi"},
            "reclaim": "never",
        },
    }
    assert remarks == []


def test_a_resource_with_two_flavors_anywhere_has_its_flavor_everywhere(convert):
    config, _ = convert(
        kueue("ClusterQueue", "a", ("H100", {"nvidia.com/gpu": (4,), "cpu": (8,)}), cohort="c"),
        kueue("ClusterQueue", "b", ("t4", {"nvidia.com/gpu": (2,)}), cohort="c"),
    )
    assert config["queues"]["c/a"]["quota"] == {"gpu:h100": 4, "cpu": 8}
    assert config["queues"]["c/b"]["max"] == {"gpu:h100": 0, "cpu": 0}


def test_kueues_policies_carry_over_and_all_else_is_named(convert):
    preemption = {
        "withinClusterQueue": "LowerPriority",
        "reclaimWithinCohort": "Any",
        "borrowWithinCohort": {"policy": "LowerPriority"},
    }
    said = {"queueingStrategy": "StrictFIFO", "stopPolicy": "HoldAndDrain", "fairSharing": {"weight": 0}}
    unsaid = {
        "namespaceSelector": {},
        "flavorFungibility": {"whenCanBorrow": "Borrow", "whenCanPreempt": "X"},
    }
    config, remarks = convert(
        kueue("ClusterQueue", "q", preemption=preemption, brandNew=False, **said, **unsaid),
        kueue("Cohort", "q"),
        kueue("LocalQueue", "inbox"),
    )
    assert config["queues"]["q-queue"] == {
        "weight": 0.001,
        "order": "strict",
        "preempt": "lower",
        "reclaim": "any",
        "preempt_to_borrow": 2**31 - 1,
        "paused": True,
    }
    words = ("LocalQueue inbox", "q-queue", "weight is 0", "HoldAndDrain", "spec.brandNew", "whenCanPreempt")
    assert [word in line for word, line in zip(words, remarks, strict=True)] == [True] * 6


def test_volcanos_weights_divide_the_pool_only_if_no_queue_deserves_anything(convert):
    root = volcano("root", weight=1, deserved={"cpu": 99})
    config, remarks = convert(root, volcano("a", parent="root", weight=3, reclaimable=True, priority=0))
    assert config == {"pool": {"entitlement": "fair-share"}, "queues": {"a": {"weight": 3}}}
    assert remarks == ["Queue root: spec.deserved is left behind"]

    bounds = {"deserved": {"cpu": 5}, "capability": {"cpu": 4}, "guarantee": {"resource": {"cpu": 6}}}
    config, remarks = convert({"kind": "QueueList", "items": [volcano("b", parent="a", **bounds)]})
    assert config == {"queues": {"a/b": {key: {"cpu": 4} for key in ("quota", "keep", "max")}}}
    assert len(remarks) == 2


def test_yunikorn_is_read_from_its_config_map_with_or_without_a_root(convert):
    team = {
        "name": "team",
        "resources": {"guaranteed": {"vcore": "500m", "memory": 2000}},
        "properties": {"preemption.delay": "1m30s", "preemption.policy": "fence"},
        "childtemplate": {"resources": {"max": {"vcore": 2}}, "maxapplications": 3},
    }
    expected = {
        "team": {"quota": {"cpu": 0.5, "memory": "2K"}, "preempt_after": "1m30s"},
        "team/*": {"max": {"cpu": 2}},
    }
    for queues in ([team], [{"name": "root", "queues": [team]}]):
        ours = {"name": "default", "nodesortpolicy": {"type": "binpacking"}, "queues": queues}
        data = {"queues.yaml": yaml.safe_dump({"partitions": [{"name": "other"}, ours]}), "log.level": "INFO"}
        config, remarks = convert({"kind": "ConfigMap", "metadata": {"name": "yk"}, "data": data})
        assert config == {"pool": {"placement": "pack"}, "queues": expected}
        words = ("partition other", "team: properties.preemption.policy", "maxapplications", "log.level")
        assert [word in line for word, line in zip(words, remarks, strict=True)] == [True] * 4


@pytest.mark.parametrize(
    ("documents", "cause"),
    [
        ([{"kind": "Service"}], "no queue .*theirs.yaml"),
        ([volcano("a"), volcano("a")], "Queue a is given twice"),
        ([volcano("a", parent="b"), volcano("b", parent="a")], "circle"),
        ([volcano("a", deserved={"cpu": "lots"})], "Queue a: spec.deserved.cpu"),
        ([volcano("a", deserved=[1])], "spec.deserved must be a table"),
        ([volcano(None)], "metadata.name is missing"),
        (["words"], "must be a table"),
        ([yaml.safe_load("partitions: [{name: p, queues: &q [{name: a, queues: *q}]}]")], "levels"),
    ],
)
def test_a_slip_is_named(convert, documents, cause):
    with pytest.raises(InputError, match=cause):
        convert(*documents)


@pytest.mark.parametrize("ending", ["yaml", "json"])
def test_a_foreign_config_is_sent_to_import_which_takes_it_from_a_pipe_too(tmp_path, ending):
    text = json.dumps(volcano('say "é"', weight=2)) + ("\n---\n{kind: Pod}" if ending == "yaml" else "")
    (path := tmp_path / f"theirs.{ending}").write_text(text)
    with pytest.raises(InputError, match="admitq import"):
        checked_document(path)
    done = subprocess.run(
        admitq_command("import", "-"), input=text, capture_output=True, text=True, check=True
    )
    assert tomllib.loads(done.stdout)["queues"] == {'say "é"': {"weight": 2}}


def test_every_unit_of_kubernetes_is_read_and_a_sum_past_the_largest_quantity_is_cut(convert):
    config, _ = convert(kueue("ClusterQueue", "a", ("f", {"cpu": ["1500u"], "memory": ["8Ei"], "x": ["1E"]})))
    assert config["queues"]["a"]["quota"] == {"cpu": 0.002, "memory": "1024Pi", "x": 10**18}


def test_a_selector_that_selects_all_is_not_missed(convert):
    selector = {"matchLabels": {}, "matchExpressions": []}
    assert convert(kueue("ClusterQueue", "a", namespaceSelector=selector))[1] == []


def test_json_may_have_tabs_and_a_typed_list_need_not_repeat_its_kind(tmp_path):
    listed = {
        "apiVersion": volcano("a")["apiVersion"],
        "kind": "QueueList",
        "items": [{"metadata": {"name": "a"}}],
    }
    (path := tmp_path / "queues.json").write_text(json.dumps(listed, indent="\t"))
    assert tomllib.loads(import_files([path])[0])["queues"] == {"a": {}}
