"""The files in golden/ are format 1 as it was released. Never write them again."""

import json
import re
import shutil
from pathlib import Path
from typing import get_args

import msgspec
import pytest

import admitq
from admitq.events.schema import Event

GOLDEN = Path(__file__).parent / "golden"
KINDS = {kind.__struct_config__.tag: kind for kind in get_args(Event)}


@pytest.mark.parametrize("source", ["log.jsonl", "archive"])
def test_format_1_still_replays_to_the_same_pool(source):
    client, expected = admitq.Client(), json.loads((GOLDEN / "status.json").read_text())
    found = msgspec.to_builtins(client.replay(source=GOLDEN / source))
    assert {name: found[name] for name in expected} == expected
    assert client.verify(source=GOLDEN / source).findings == []


@pytest.mark.parametrize("pattern", ["log.jsonl", "archive/*.seal", "archive/*.snapshot"])
def test_a_newer_format_is_refused_by_name(pattern, tmp_path):
    copy = shutil.copytree(GOLDEN, tmp_path / "copy")
    for path in copy.glob(pattern):
        path.write_bytes(path.read_bytes().replace(b'"v":1', b'"v":2', 1))
    with pytest.raises(admitq.LogError, match="has format 2"):
        admitq.Client().verify(source=copy / pattern.split("/")[0])


def test_the_docs_name_every_event_and_field():
    page = (Path(__file__).parents[2] / "docs" / "events.md").read_text()
    rows = dict(re.findall(r"^\| `(\w+)` \|.*\|(.*)\|$", page.partition("## Types")[2], re.M))
    fields = {tag: set(kind.__struct_fields__) - {"v", "seq", "at"} for tag, kind in KINDS.items()}
    assert {tag: set(re.findall(r"`(\w+)`", cell)) for tag, cell in rows.items()} == fields
    explained = set(re.findall(r"^\| `(\w+)` \|", page.partition("## Types")[0], re.M))
    assert explained == set().union(*fields.values(), {"v", "seq", "at", "type"})
