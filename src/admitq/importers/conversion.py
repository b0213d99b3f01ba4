"""Sorts the files' objects by their scheduler, and hands them to its importer."""

import tomllib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from admitq.events.config_parser import parse_config
from admitq.events.documents import read_yaml_stream, yaml_stream
from admitq.events.errors import InputError
from admitq.importers import kueue, volcano, yunikorn
from admitq.importers.draft import Draft
from admitq.importers.part import Part

_CLUSTER_QUEUE, _COHORT = ("kueue.x-k8s.io", "ClusterQueue"), ("kueue.x-k8s.io", "Cohort")
_FLAVOR, _VOLCANO_QUEUE = ("kueue.x-k8s.io", "ResourceFlavor"), ("scheduling.volcano.sh", "Queue")
_YUNIKORN_KEY = "queues.yaml"


def import_files(paths: Sequence[Path]) -> tuple[str, list[str]]:
    """A config in TOML, and a line for each thing that it leaves behind or changes."""
    draft = Draft()
    specs: defaultdict[tuple[str, str], dict[str, Part]] = defaultdict(dict)
    for path in paths:
        for document in _objects(read_yaml_stream(path), path):
            _sort(draft, specs, document, path)
    kueue.convert(draft, specs[_CLUSTER_QUEUE], specs[_COHORT])
    volcano.convert(draft, specs[_VOLCANO_QUEUE])
    for flavor in specs[_FLAVOR].values():
        draft.finish(flavor)
    files = ", ".join(map(str, paths))
    if not draft.queues:
        raise InputError(f"found no queue of Kueue, Volcano or YuniKorn in {files}")
    text = draft.toml()
    try:
        parse_config(tomllib.loads(text))
    except InputError as error:
        raise InputError(f"{files} would give a config that admitq refuses: {error}") from None
    return text, draft.remarks


def _objects(documents: list[object], path: Path) -> Iterator[object]:
    for document in documents:
        if isinstance(document, dict) and str(document.get("kind")).endswith("List"):
            # The items of a ClusterQueueList need not say what they are.
            implied = {
                "apiVersion": document.get("apiVersion"),
                "kind": document["kind"].removesuffix("List"),
            }
            for item in Part(document, str(path)).entries("items"):
                yield implied | item if isinstance(item, dict) else item
        elif document is not None:
            yield from document if isinstance(document, list) else [document]


def _sort(draft: Draft, specs: dict[tuple[str, str], dict[str, Part]], document: object, path: Path) -> None:
    top = Part(document, f"a document of {path}")
    if isinstance(document, dict) and "partitions" in document:
        yunikorn.convert(draft, top)
        return
    group, kind = str(top.take("apiVersion")).partition("/")[0], top.name("kind")
    if kind is None:
        draft.remarks.append(f"{top.owner} has neither a kind nor partitions, and is left behind")
    elif (group, kind) in (_CLUSTER_QUEUE, _COHORT, _FLAVOR, _VOLCANO_QUEUE):
        if (name := top.part("metadata").required_name()) in specs[group, kind]:
            raise InputError(f"{path}: {kind} {name} is given twice; keep one")
        specs[group, kind][name] = Part(top.take("spec"), f"{kind} {name}", "spec.")
    else:
        owner = f"{kind} {top.part('metadata').name('name') or f'of {path}'}"
        data = Part(top.take("data") if kind == "ConfigMap" else None, owner, "data.")
        if (text := data.take(_YUNIKORN_KEY)) is None:
            draft.remarks.append(f"{owner} is left behind")
            return
        try:
            configs = yaml_stream(str(text))
        except ValueError as error:
            raise InputError(f"{data.place(_YUNIKORN_KEY)} is not valid YAML: {error}") from None
        for config in configs:
            yunikorn.convert(draft, Part(config, owner))
        draft.finish(data)
