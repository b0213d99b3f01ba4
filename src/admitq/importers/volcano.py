"""Volcano: each Queue sits below its parent, and `root` is the pool."""

from collections.abc import Mapping

from admitq.importers.draft import Draft, path_of
from admitq.importers.part import Part

_ROOT = "root"


def convert(draft: Draft, queues: Mapping[str, Part]) -> None:
    """`queues` has each object's `spec`, by its name."""
    parents = {name: spec.name("parent") for name, spec in queues.items()}
    parents = {name: parent for name, parent in parents.items() if parent != _ROOT}
    quotas = {name: spec.amounts("deserved") for name, spec in queues.items() if name != _ROOT}
    if quotas and not any(quotas.values()):
        draft.pool["entitlement"] = "fair-share"
    for name, spec in queues.items():
        for key, default in (("reclaimable", True), ("priority", 0), ("dequeueStrategy", "traverse")):
            spec.drop_default(key, default)
        kept = spec.part("guarantee")
        if name == _ROOT:
            spec.take("weight")  # it has no siblings
        else:
            settings = {
                "quota": quotas[name],
                "keep": kept.amounts("resource"),
                "max": spec.amounts("capability"),
                "weight": draft.weight(spec),
            }
            draft.add(path_of(name, parents, spec.owner), spec.owner, settings)
        draft.finish(spec)
