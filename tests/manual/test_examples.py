"""The examples, run as their docstrings say."""

import ast
import importlib.util
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(pool, script):
    process = pool.spawn([sys.executable, str(EXAMPLES / script)])
    assert process.wait(110) == 0, pool.log_of(process)
    return pool.log_of(process)


def test_the_router_keeps_each_conversation_on_one_back_end(pool):
    pool.scheduler(None, "--config", str(EXAMPLES / "llm_router.toml"))
    routes = [line.split()[2:] for line in run(pool, "llm_router.py").splitlines()]
    assert len(routes) == 8
    assert set(map(tuple, routes)) == {("llm-0",) * 4, ("llm-1",) * 4}


@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="torch is not installed")
def test_torch_all_reduces_across_two_nodes(pool):
    pool.scheduler(wait=False)
    for name in ("n1", "n2"):
        pool.worker(name, "cpu=1", "--path", str(EXAMPLES))
    result = ast.literal_eval(run(pool, "all_reduce.py"))
    assert (result["sum"], sorted(result["nodes"])) == (3, ["n1", "n2"])
