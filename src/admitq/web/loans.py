"""Who borrows from whom.

The scheduler lends from a common pot, so this is an account of the pool as it stands. Idle quota is set
against the nearest borrowers in the tree, largest first.
"""

from collections import defaultdict
from typing import NamedTuple

from admitq.client.status import Status, flavored
from admitq.events.units import GPU, natural, to_amounts


class Loan(NamedTuple):
    borrower: str
    lender: str | None  # None for capacity that is in nobody's quota
    resource: str
    quantity: float


def _loans_of(status: Status, resource: str) -> list[Loan]:
    # By the parent at which they are settled next. The root has the empty name.
    owing: defaultdict[str, dict[str, int]] = defaultdict(dict)
    idle: defaultdict[str, dict[str, int]] = defaultdict(dict)
    handed_down: defaultdict[str, int] = defaultdict(int)
    loans = []

    def settle(name: str) -> None:
        lenders = sorted(idle[name], key=lambda lender: idle[name][lender])
        for borrower in sorted(owing[name], key=lambda borrower: -owing[name][borrower]):
            while lenders and owing[name][borrower]:
                amount = min(owing[name][borrower], idle[name][lenders[-1]])
                if amount:
                    loans.append(Loan(borrower, lenders[-1], resource, natural(amount)))
                owing[name][borrower] -= amount
                idle[name][lenders[-1]] -= amount
                if not idle[name][lenders[-1]]:
                    lenders.pop()

    for name, queue in reversed(status.queues.items()):
        used, quota, keep = (
            to_amounts(part).get(resource, 0) for part in (queue.used, queue.quota, queue.keep)
        )
        if queue.leaf:
            owing[name][name], idle[name][name] = max(0, used - quota), max(0, quota - used)
        else:
            idle[name][name] = max(0, quota - handed_down[name])
            settle(name)
        kept, parent = max(0, keep - used), name.rpartition("/")[0]
        for lender, amount in idle[name].items():
            idle[parent][lender], kept = max(0, amount - kept), max(0, kept - amount)
        owing[parent] |= owing[name]
        handed_down[parent] += quota
    settle("")
    return loans + [Loan(name, None, resource, natural(left)) for name, left in owing[""].items() if left]


def _told_once(found: list[Loan], flavors: set[str]) -> list[Loan]:
    """A loan of R:F is one of R too. Of R there remains what no flavor accounts for."""
    told: defaultdict[tuple[str, str], list[Loan]] = defaultdict(list)
    for loan in found:
        if loan.resource in flavors:
            told[loan.borrower, loan.resource.rpartition(":")[0]].append(loan)
    left = {key: sum(loan.quantity for loan in loans) for key, loans in told.items()}

    def has_other_lender(loan: Loan) -> bool:
        return all(other.lender != loan.lender for other in told[loan.borrower, loan.resource])

    kept = []
    for loan in sorted(found, key=has_other_lender):
        key = loan.borrower, loan.resource
        repeated = min(loan.quantity, left.get(key, 0))
        left[key] = left.get(key, 0) - repeated
        if rest := round(loan.quantity - repeated, 3):
            kept.append(loan._replace(quantity=rest))
    return kept


def loans(status: Status) -> list[Loan]:
    resources = {resource for queue in status.queues.values() for resource in queue.borrowed}
    found = [loan for resource in resources for loan in _loans_of(status, resource)]
    return sorted(
        _told_once(found, flavored(status.nodes.values())),
        key=lambda loan: (
            loan.resource.partition(":")[0] != GPU,
            loan.resource,
            -loan.quantity,
            loan.borrower,
        ),
    )


def by_pair(status: Status) -> list[list[Loan]]:
    """All that one queue has from another is one line on a page."""
    pairs: defaultdict[tuple[str, str | None], list[Loan]] = defaultdict(list)
    for loan in loans(status):
        pairs[loan.borrower, loan.lender].append(loan)
    return list(pairs.values())
