"""The words of `why` for nodes that could run a job, were they not closed."""

from admitq.events.closures import causes
from admitq.events.space import Space
from admitq.events.state import Node, Shape, State
from admitq.events.units import GPU, format_duration, to_amounts
from admitq.scheduler.policy.placement import Placement

_SHOWN = 3


def describe_closed(state: State, placement: Placement, shape: Shape, now: int) -> str:
    def is_late(node: Node) -> bool:
        return placement.latest_start(node.name, shape) < now

    nodes = [
        node
        for node in state.nodes.values()
        if (node.draining or is_late(node) or (node.space.out and GPU in shape.resources))
        and (node.joined.agent is None) == shape.agentless
        and node.flavor in placement.accepted(shape)
        and node.serves(shape.queue.name)
        and shape.labels.items() <= node.joined.labels.items()
        and Space.empty(to_amounts(node.joined.resources)).fits(shape.resources)
    ]
    what = "it" if shape.members == 1 else "a member"
    sentences = [
        f"Node {node.name} could run {what} ({_causes(state, node, now)})." for node in nodes[:_SHOWN]
    ]
    if len(nodes) > _SHOWN:
        sentences.append(f"So could {len(nodes) - _SHOWN:,} more.")
    if left_ms := [state.closing[node.name] - now for node in nodes if is_late(node) and not node.draining]:
        sentences.append(
            "Until a node closes it takes resumable jobs, and those with a time limit under "
            f"{format_duration(max(0, *left_ms))}."
        )
    if any(node.name in state.closures or node.drained for node in nodes):
        sentences.append("Add a node, or run `admitq drain NODE --undo`.")
    elif nodes:
        sentences.append("A node opens again when its health check passes.")
    return " ".join(sentences)


def _causes(state: State, node: Node, now: int) -> str:
    healthy, line = (node.health.healthy, node.health.line) if node.health else (None, None)
    closures = state.closures.get(node.name, [])
    return "; ".join(causes(closures, now, draining=node.draining, healthy=healthy, line=line))
