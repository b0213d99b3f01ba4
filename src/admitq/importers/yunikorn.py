"""YuniKorn: one partition is the pool, and so is its `root`."""

from typing import Any

from admitq.events.units import parse_duration_ms
from admitq.importers.draft import Draft
from admitq.importers.part import Part


def convert(draft: Draft, config: Part) -> None:
    config.take("checksum")
    partitions = [_named(entry, "partition ", config.owner) for entry in config.entries("partitions")]
    partitions.sort(key=lambda named: named[0].lower() != "default")
    for _, other in partitions[1:]:
        draft.remarks.append(f"{other.owner} is left behind, since a pool is one partition")
    for _, partition in partitions[:1]:
        policy = partition.part("nodesortpolicy")
        if placement := policy.choice("type", {"binpacking": "pack", "fair": "spread"}):
            draft.pool["placement"] = placement
        partition.part("preemption").drop_default("enabled", True)
        _add_children(draft, partition, "")
    draft.finish(config)


def _named(entry: object, kind: str, within: str) -> tuple[str, Part]:
    name = Part(entry, f"{within}, a {kind.split()[0]}").required_name()
    part = Part(entry, kind + name)
    part.take("name")
    return name, part


def _add_children(draft: Draft, parent: Part, prefix: str) -> None:
    for entry in parent.entries("queues"):
        name, queue = _named(entry, f"queue {prefix}", parent.owner)
        queue.take("parent")  # any queue can have children here
        if not prefix and name.lower() == "root" and parent.owner.startswith("partition "):
            draft.pool |= _properties(queue)
            below = ""
        else:
            draft.add(prefix + name, queue.owner, _settings(queue))
            below = f"{prefix}{name}/"
        if any((template := _settings(queue.part("childtemplate"))).values()):
            draft.add(f"{below}*", queue.owner, template)
        _add_children(draft, queue, below)
    draft.finish(parent)


def _settings(queue: Part) -> dict[str, Any]:
    resources = queue.part("resources")
    return {"quota": resources.amounts("guaranteed"), "max": resources.amounts("max"), **_properties(queue)}


def _properties(queue: Part) -> dict[str, Any]:
    properties = queue.part("properties")
    if (delay := properties.take("preemption.delay")) is None:
        return {}
    parse_duration_ms(delay, properties.place("preemption.delay"))
    return {"preempt_after": delay}
