"""The loans and the charts, which are pure."""

from admitq.client.status import QueueStatus, Status
from admitq.events.state import Totals
from admitq.events.store.samples import OTHERS, Load, sample_of
from admitq.events.views import QueueRow
from admitq.web.charts import COLUMNS, charts
from admitq.web.loans import loans

_PLAIN = {"paused": False, "running": 0, "max": {}, "weight": 1, "head_since": None}


def loans_among(**queues):
    """Each queue is (used, quota, keep) in GPUs, with _ for the slash in its name."""
    statuses = {
        name.replace("_", "/"): QueueStatus(
            **{part: {"gpu": gpus} for part, gpus in zip(("used", "quota", "keep"), numbers, strict=True)},
            leaf=not any(other.startswith(f"{name}_") for other in queues),
            borrowed={"gpu": max(0, numbers[0] - numbers[1])},
            waiting=0,
            **_PLAIN,
        )
        for name, numbers in queues.items()
    }
    found = loans(Status(seq=1, at=0, capacity={}, queues=statuses, nodes={}, reservations=[]))
    return {(loan.borrower, loan.lender): loan.quantity for loan in found}


def test_a_queue_borrows_from_its_sibling_then_its_parent_then_the_rest_then_spare_room():
    assert loans_among(a=(9.5, 5, 0), a_x=(9.5, 2, 0), a_y=(0, 2, 0), b=(1, 4, 0)) == {
        ("a/x", "a/y"): 2,
        ("a/x", "a"): 1,
        ("a/x", "b"): 3,
        ("a/x", None): 1.5,
    }


def test_a_loan_within_a_parent_stays_there():
    assert loans_among(a=(4, 4, 0), a_x=(4, 2, 0), a_y=(0, 2, 0), b=(0, 8, 0)) == {("a/x", "a/y"): 2}


def test_what_a_queue_keeps_is_not_lent():
    assert loans_among(a=(5, 0, 0), b=(1, 4, 3)) == {("a", "b"): 1, ("a", None): 4}
    assert loans_among(a=(5, 0, 0), b=(0, 4, 3), b_x=(0, 4, 0)) == {("a", "b/x"): 1, ("a", None): 4}


def test_a_sample_holds_until_the_next():
    history = [(0, {"a": Load(30, {"gpu": 4})}), (1500, {"a": Load(0, {"gpu": 8})})]
    use, backlog = charts(history, 2000, 1000, "gpu", 8)
    change = COLUMNS // 2 - 1
    assert (use.top, backlog.top) == (8, 40)
    assert use.bands[0].path.startswith(f"M0,50.0 {change},50.0 {change},0.0 {COLUMNS},0.0 ")
    assert backlog.bands[0].path.startswith(f"M0,25.0 {change},25.0 {change},100.0 ")


def test_many_queues_are_summed_and_not_dropped():
    row = QueueRow(leaf=True, waiting=2, used={"cpu": 1}, quota={}, keep={}, totals=Totals(), **_PLAIN)
    sample = sample_of({f"q{number}": row for number in range(100)})
    assert (len(sample), sample[OTHERS]) == (17, Load(168, {"cpu": 84}))
    use, _ = charts([(0, sample)], 2000, 1000, "cpu", 100)
    assert [band.colour for band in use.bands] == [1, 2, 3, 4, 5, 6, 7, 8, 0]
    assert use.bands[-1].path.startswith("M0,0.0 ")
