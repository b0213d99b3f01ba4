"""Kueue: each ClusterQueue is a leaf below its cohorts."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from admitq.events import limits
from admitq.importers.draft import Draft, path_of
from admitq.importers.part import Part, resource_name

_PREEMPT = {"Never": None, "LowerPriority": "lower", "LowerOrNewerEqualPriority": "lower-or-newer"}
_RECLAIM = {"Never": "never", "LowerPriority": "lower", "Any": "any"}


class _Quota(NamedTuple):
    resource: str
    flavor: str
    nominal: int
    borrowing: int | None
    lending: int | None


def convert(draft: Draft, queues: Mapping[str, Part], cohorts: Mapping[str, Part]) -> None:
    """Both have each object's `spec`, by its name."""
    specs = _by_path(draft, queues, cohorts)
    quotas = {path: list(_quotas(spec)) for path, spec in specs.items()}
    flavors = Counter(resource for resource, _ in {quota[:2] for own in quotas.values() for quota in own})
    named = {
        path: {(f"{q.resource}:{q.flavor}" if flavors[q.resource] > 1 else q.resource): q for q in own}
        for path, own in quotas.items()
    }
    nothing = dict.fromkeys((name for own in named.values() for name in own), 0)
    sums: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for path, own in named.items():
        for depth in range(1, path.count("/") + 2):
            sums["/".join(path.split("/")[:depth])].update({name: q.nominal for name, q in own.items()})
    leaves = set(queues.values())
    for path, total in sums.items():
        spec, own = specs.get(path) or Part(None, f"Cohort {path}"), named.get(path, {})
        most = {name: total[name] + q.borrowing for name, q in own.items() if q.borrowing is not None}
        if "/" not in path:  # Kueue lends nothing across trees, and knows no room beyond its quotas
            most = nothing | total
        elif spec in leaves:
            most |= {name: 0 for name in nothing if name not in own}
        kept = {name: total[name] - q.lending for name, q in own.items() if q.lending is not None}
        settings = {
            "quota": dict(+total) if own else {},
            "keep": {name: amount for name, amount in kept.items() if amount > 0},
            "max": most,
            "weight": draft.weight(spec.part("fairSharing")),
        }
        draft.add(path, spec.owner, settings | (_policies(draft, spec) if spec in leaves else {}))
        draft.finish(spec)


def _by_path(draft: Draft, queues: Mapping[str, Part], cohorts: Mapping[str, Part]) -> dict[str, Part]:
    above = {name: spec.name("parentName", "parent") for name, spec in cohorts.items()}
    homes = {name: spec.name("cohortName", "cohort") for name, spec in queues.items()}
    specs = {path_of(name, above, spec.owner): spec for name, spec in cohorts.items()}
    known = {*above, *above.values(), *homes.values()}
    for name, spec in queues.items():
        home, ours = homes[name], name
        if name in known and above.get(name) == home:
            ours = f"{name}-queue"
            draft.remarks.append(f"{spec.owner} becomes {ours}, since a cohort beside it has its name")
        specs[f"{path_of(home, above, spec.owner)}/{ours}" if home else ours] = spec
    return specs


def _quotas(spec: Part) -> Iterator[_Quota]:
    for group in spec.parts("resourceGroups"):
        group.take("coveredResources")  # each flavor lists them again
        for flavor in group.parts("flavors"):
            name = flavor.required_name().lower()
            for entry in flavor.parts("resources"):
                yield _Quota(
                    resource_name(entry.required_name()),
                    name,
                    entry.amount("nominalQuota") or 0,
                    entry.amount("borrowingLimit"),
                    entry.amount("lendingLimit"),
                )


def _policies(draft: Draft, spec: Part) -> dict[str, Any]:
    preemption, fungibility = spec.part("preemption"), spec.part("flavorFungibility")
    fungibility.drop_default("whenCanBorrow", "Borrow", "MayStopSearch")
    fungibility.drop_default("whenCanPreempt", "TryNextFlavor")
    spec.part("namespaceSelector")  # only its keys that are not empty are missed
    borrowing, threshold = preemption.part("borrowWithinCohort"), None
    if borrowing.choice("policy", {"Never": False, "LowerPriority": True}):
        given = borrowing.take("maxPriorityThreshold")
        threshold = limits.PRIORITY if given is None else given
    stop = spec.choice("stopPolicy", {"None": None, "Hold": "hold", "HoldAndDrain": "drain"})
    if stop == "drain":
        draft.remarks.append(f"{spec.place('stopPolicy')} is HoldAndDrain, but a pause evicts nothing")
    return {
        "order": spec.choice("queueingStrategy", {"StrictFIFO": "strict", "BestEffortFIFO": None}),
        "preempt": preemption.choice("withinClusterQueue", _PREEMPT),
        "reclaim": preemption.choice("reclaimWithinCohort", _RECLAIM) or "never",
        "preempt_to_borrow": threshold,
        "paused": True if stop else None,
    }
