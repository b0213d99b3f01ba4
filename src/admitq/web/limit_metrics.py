"""Named limits as metrics. A label is an entry of the config, so a template's keys are summed under it."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from prometheus_client.core import GaugeMetricFamily, Metric

from admitq.client.limits import scan_limits
from admitq.events.accounts import limit_for
from admitq.events.store import rows
from admitq.events.store.link import Link

MOST_LIMITS = 200
_OTHERS = "**"  # since "*" can be a template
_MEANINGS = {
    "keys": "Keys in use.",
    "waiting": "Waiting jobs that are charged to them.",
    "running": "Admitted jobs that are charged to them.",
    "used": "The summed cost of those admitted jobs.",
    "spent": "The summed cost of the starts within the window of its rate.",
    "fullness": "The share of its `running` or `rate` that the fullest key has taken.",
}


def limit_metrics(link: Link) -> Iterator[Metric]:
    if not (declared := rows.read_config(link).limits):
        return
    labels = dict.fromkeys(declared, _OTHERS) | {name: name for name in islice(declared, MOST_LIMITS)}
    values = {name: defaultdict(float, dict.fromkeys(labels.values(), 0.0)) for name in _MEANINGS}
    for key, row in scan_limits(link):
        label = limit_for(labels, key) or _OTHERS
        values["keys"][label] += 1
        for name in ("waiting", "running", "used", "spent"):
            values[name][label] += getattr(row, name)
        shares = [
            part / whole for part, whole in ((row.used, row.max_running), (row.spent, row.rate)) if whole
        ]
        values["fullness"][label] = max([values["fullness"][label], *shares])
    for name, meaning in _MEANINGS.items():
        family = GaugeMetricFamily(f"admitq_limit_{name}", meaning, labels=["limit"])
        for label, value in values[name].items():
            family.add_metric([label], value)
        yield family
