"""The files in golden/ are format 1 as it was released. Never write them again."""

import json
import re
import shutil
import zlib
from hashlib import sha256
from pathlib import Path
from typing import get_args

import msgspec
import pytest

import admitq
from admitq.events import snapshot_file
from admitq.events.codec import decode_event, encode
from admitq.events.schema import Event
from admitq.events.snapshot import take_snapshot

GOLDEN = Path(__file__).parent / "golden"
KINDS = {kind.__struct_config__.tag: kind for kind in get_args(Event)}
SINCE_FORMAT_2 = {
    "task_skipped",
    "node_health",
    "job_scheduled",
    "job_deferred",
    "job_retried",
    "job_updated",
    "queue_dropped",
    "limit_charged",
    "limit_eased",
    "retry_expected",
    "retry_abandoned",
}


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
        path.write_bytes(path.read_bytes().replace(b'"v":1', b'"v":3', 1))
    with pytest.raises(admitq.LogError, match="has format 3"):
        admitq.Client().verify(source=copy / pattern.split("/")[0])


def within(old, new):
    """Fields may have been added since."""
    if isinstance(old, dict):
        return all(name in new and within(value, new[name]) for name, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return old == new


def test_no_stored_field_of_any_event_is_dropped_in_reading():
    lines = [line for path in GOLDEN.glob("*.jsonl") for line in path.read_bytes().splitlines()]
    assert {json.loads(line)["type"] for line in lines} == KINDS.keys() - SINCE_FORMAT_2
    for line in lines:
        assert within(json.loads(line), json.loads(encode(decode_event(line)))), line


def test_no_stored_field_of_a_snapshot_is_dropped_in_reading():
    filled = set()
    for path in GOLDEN.rglob("*.snapshot"):
        data = path.read_bytes()
        stored = json.loads(zlib.decompress(data.partition(b"\n")[2]))
        state, _ = snapshot_file.unpack(data, stored["seq"], path.name)
        assert within(stored, json.loads(encode(take_snapshot(state)))), path
        filled |= {name for name, value in stored.items() if value}
    assert filled >= {"queues", "nodes", "jobs", "reservations", "holds", "sessions", "commands"}


def test_a_field_added_to_a_snapshots_header_does_not_look_like_damage():
    line, _, body = (GOLDEN / "archive" / f"{128:015}.snapshot").read_bytes().partition(b"\n")
    header = json.loads(line) | {"checksum": "", "later": 1}
    header["checksum"] = sha256(encode(header) + body).hexdigest()
    assert snapshot_file.checked(encode(header) + b"\n" + body, 128, "it").seq == 128


@pytest.mark.parametrize(("step", "words"), [(slice(0), "holds no events"), (slice(None, None, -1), "order")])
def test_an_empty_or_reversed_export_is_refused(step, words, tmp_path):
    export = tmp_path / "log.jsonl"
    export.write_bytes(b"\n".join((GOLDEN / "log.jsonl").read_bytes().splitlines()[step]))
    with pytest.raises(admitq.InputError, match=words):
        admitq.Client().log(source=export)


def test_a_number_past_the_log_is_not_silently_taken_for_its_end():
    client, source = admitq.Client(), GOLDEN / "log.jsonl"
    for end in ("since", "until"):
        with pytest.raises(admitq.InputError, match="1800000005000"):
            list(client.log(source=source, **{end: "1800000005"}))
    assert list(client.log(source=source, since=250)) == []
    with pytest.raises(admitq.LogError, match="ends at event 249"):
        client.log(source=source, since=251)


def test_with_no_redis_a_lost_last_segment_is_found_and_an_unfinished_one_is_not_damage(tmp_path):
    client, copy = admitq.Client(), shutil.copytree(GOLDEN / "archive", tmp_path / "copy")
    packed, seal = sorted(copy.glob("*129-*"))
    seal.unlink()
    assert not client.verify(source=copy).ok
    data = packed.read_bytes()
    packed.unlink()
    assert [finding.seq for finding in client.verify(source=copy).findings] == [129]
    packed.write_bytes(data)
    (copy / f"{249:015}.snapshot").unlink()
    assert (client.verify(source=copy).findings, client.replay(source=copy).seq) == ([], 128)


def test_the_docs_name_every_event_and_field():
    page = (Path(__file__).parents[2] / "docs" / "events.md").read_text()
    rows = dict(re.findall(r"^\| `(\w+)` \|.*\|(.*)\|$", page.partition("## Types")[2], re.M))
    fields = {tag: set(kind.__struct_fields__) - {"v", "seq", "at"} for tag, kind in KINDS.items()}
    assert {tag: set(re.findall(r"`(\w+)`", cell)) for tag, cell in rows.items()} == fields
    explained = set(re.findall(r"^\| `(\w+)` \|", page.partition("## Types")[0], re.M))
    assert explained == set().union(*fields.values(), {"v", "seq", "at", "type"})
