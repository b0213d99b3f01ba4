"""An hour of LLM conversations, with and without sessions. See docs/studies.md."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from admitq.scheduler.simulator.report.summary import POOL, describe_waits, summarise, waits_by
from admitq.scheduler.simulator.result import run
from admitq.scheduler.simulator.scenario import parse_scenario

TRACE = "mooncake_conversation_trace.jsonl"
PREFILL_TOKENS_PER_S = 10_000
DECODE_TOKENS_PER_S = 30
NODES = 8
SLOTS = (8, 6)  # on each node: a pool with room to spare, and a tight one
TTL_S = 300
SETUPS = {"no sessions": None, "sessions": 0, "sessions, 1 s grace": 1}


def read_requests(path: Path) -> list[dict]:
    with path.open(encoding="utf-8") as file:
        return [
            {
                "id": str(number),
                "submit_at": row["timestamp"] / 1000,
                "runs_for": row["input_length"] / PREFILL_TOKENS_PER_S
                + row["output_length"] / DECODE_TOKENS_PER_S,
                "resources": {"slots": 1},
                "session": "-".join(map(str, row["hash_ids"][:2])),  # the first block is the same in all
            }
            for number, row in enumerate(map(json.loads, file))
        ]


def measure(requests: list[dict], slots: int, grace: int | None) -> list[str]:
    scenario = {
        "pool": {"placement": "spread", "session_ttl": TTL_S, "session_grace": grace or 0},
        "nodes": {f"llm-{n}": {"resources": {"slots": slots}} for n in range(NODES)},
        "jobs": [request | {"session": None} if grace is None else request for request in requests],
    }
    result = run(parse_scenario(scenario))
    earlier = defaultdict(list)
    follow_ups, cold, on_warm_node = [], [], 0
    for request in requests:
        (this,), at = result.history.jobs[request["id"]].runs, request["submit_at"]
        session = earlier[request["session"]]
        if any(at - TTL_S <= other.end <= at for other in session):
            follow_ups.append(this.start - at)
            last = max((other for other in session if other.end <= this.start), key=lambda other: other.end)
            on_warm_node += last.nodes == this.nodes
        else:
            cold.append(this.start - at)
        session.append(this)
    waits = [describe_waits(sorted(found)) for found in (follow_ups, cold, waits_by(result, "queue")[POOL])]
    return [
        f"{summarise(result).pool.utilisation['slots']:.0%}",
        f"{len(follow_ups):,}",
        f"{on_warm_node / len(follow_ups):.1%}",
        *(f"{wait.mean:.2f} / {wait.p99:.2f}" for wait in waits),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=f"holds {TRACE}")
    if not (path := parser.parse_args().folder / TRACE).is_file():
        parser.error(f"there is no {path}")
    requests = read_requests(path)
    print(f"{len(requests):,} requests in {len({request['session'] for request in requests}):,} sessions")
    print(
        "slots | setup | utilisation | follow-ups | on warm node | waits in s, mean / p99: warm | cold | all"
    )
    for slots in SLOTS:
        for setup, grace in SETUPS.items():
            print(slots * NODES, setup, *measure(requests, slots, grace), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
