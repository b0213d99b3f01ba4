"""What closes a node: its health check, and the drains that last."""

from admitq.events import commands as c
from admitq.events.config import NodeConfig
from support.scenarios import Desk


def test_a_failing_health_check_closes_a_node_apart_from_any_drain():
    desk = Desk()
    spec = NodeConfig(resources={"cpu": 1})
    assert desk.request(c.Join, node="n", agent="n", spec=spec, unhealthy="disk\x1b full")[1] == "node_health"
    assert desk.enqueue("j") == ["job_enqueued"]
    assert desk.request(c.Health, agent="n", healthy=False, line="disk\x1b full") == []
    desk.request(c.Drain, node="n", draining=False)
    assert "health check fails: disk\\x1b full" in desk.refusal.message
    desk.request(c.Drain, node="n")
    assert desk.request(c.Health, agent="n", healthy=True) == ["node_health"]
    assert desk.request(c.Health, agent="former", healthy=False) == []
    assert "job_admitted" in desk.request(c.Drain, node="n", draining=False)
