"""`Client.admit` and `AsyncClient.admit`."""

import asyncio
import random
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from admitq import AsyncClient, Client, InputError, RejectedError, UnavailableError, WaitTimeoutError
from support.pool import wait_for

NODE_TIMEOUT_S = 2
CONFIG = {
    "pool": {"node_timeout": NODE_TIMEOUT_S},
    "queues": {
        "ranked": {"preempt": "lower"},
        "small": {"max": {"slots": 1}},
        "wary": {"on_disconnect": "stop"},
    },
    "nodes": {
        "a": {"resources": {"slots": 8, "lock": 1}},
        "b": {"resources": {"slots": 8, "gpu": 2}},
    },
}
PATIENT = CONFIG | {"pool": {"node_timeout": 600}}  # nothing is freed by a timeout
LOCK, SLOT = {"lock": 1}, {"slots": 1}


@pytest.fixture(scope="module")
def scheduled(module_pool):
    module_pool.start(PATIENT)
    return module_pool


@pytest.fixture
def shared(scheduled):
    """No test may leak a grant, though its client stays open."""
    yield scheduled
    scheduled.wait_idle()
    scheduled.client.apply(PATIENT)


def waiting(pool):
    return wait_for(lambda: pool.client.jobs(state="waiting"))


def use(client, queue="chat", **options):
    with client.admit(queue, **options) as grant:
        return grant


def holder(pool, script):
    setting = "import admitq, os, sys, time; client = admitq.Client()\n"
    return pool.spawn([sys.executable, "-u", "-c", setting + script])


def test_a_grant_lasts_for_its_block_and_the_log_has_its_outcome(shared):
    with shared.client.admit("chat", resources={"gpu": 2}) as grant:
        assert (grant.node, grant.nodes, grant.devices, grant.stopping) == ("b", ["b"], [0, 1], False)
        assert shared.client.status().queues["chat"].used == {"gpu": 2}
    with pytest.raises(KeyError), shared.client.admit("chat", resources=SLOT) as failed:
        raise KeyError
    shared.wait_idle()
    assert shared.story(grant.job) == ["job_enqueued", "job_admitted", "job_started", "job_released"]
    assert [shared.events(one.job)[-1]["outcome"] for one in (grant, failed)] == ["finished", "failed"]


def test_a_gang_lease_names_all_its_nodes(shared):
    grant = use(shared.client, resources={"slots": 8}, members=2)
    assert (sorted(grant.nodes), grant.nodes[0], grant.members) == (["a", "b"], grant.node, 2)


def test_a_request_times_out_is_rejected_or_is_cancelled(shared):
    client = shared.client
    with client.admit("chat", resources=LOCK, max_wait=0), ThreadPoolExecutor() as threads:
        for max_wait in (0, "50ms"):
            with pytest.raises(WaitTimeoutError, match="granted nothing"):
                use(client, resources=LOCK, max_wait=max_wait)
        with pytest.raises(RejectedError, match="above the max"):
            use(client, "small", resources={"slots": 2})
        with pytest.raises(InputError, match="resources"):
            use(client, resource=LOCK)
        wait_for(lambda: not client.jobs(state="waiting"))
        blocked = threads.submit(use, client, resources=LOCK)
        client.cancel(waiting(shared)[0].id)
        assert isinstance(blocked.exception(45), RejectedError)


def test_a_preempted_holder_is_told_once_and_keeps_its_room_until_it_leaves(shared):
    told = []

    def on_stop():
        told.append(True)
        raise RuntimeError("a faulty callback must not silence the client")

    with ThreadPoolExecutor() as threads:
        with shared.client.admit("ranked", resources=LOCK, on_stop=on_stop) as grant:
            urgent = threads.submit(use, shared.client, "ranked", resources=LOCK, priority=5)
            wait_for(lambda: grant.stopping)
            shared.client.cancel(grant.job)
            use(shared.client, resources=SLOT)  # its notice comes after the second stop
            assert (told, urgent.done()) == ([True], False)
        assert urgent.result(45).node == "a"


def test_a_lease_is_renewed_while_it_is_held_and_while_it_waits(shared):
    shared.client.apply(CONFIG)
    with Client(shared.url) as first, Client(shared.url) as second, ThreadPoolExecutor() as threads:
        with first.admit("wary", resources=LOCK) as grant:
            follower = threads.submit(use, second, resources=LOCK)
            time.sleep(3 * NODE_TIMEOUT_S)
            assert (grant.stopping, follower.done(), shared.story(grant.job)[-1]) == (
                False,
                False,
                "job_started",
            )
        assert follower.result(45).node == "a"


HOLDS_AND_WAITS = """
with client.admit("chat", resources={"lock": 1}, on_stop=lambda: print("told")):
    with client.admit("chat", resources={"lock": 1}):
        pass
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_silent_holder_loses_its_grant_and_its_place_in_line(shared, number):
    shared.client.apply(CONFIG)
    process = holder(shared, HOLDS_AND_WAITS)
    waiting(shared)
    held, in_line = shared.client.jobs()
    process.send_signal(number)
    shared.wait_idle()
    assert [shared.events(job.id)[-1]["reason"] for job in (held, in_line)] == ["holder_lost"] * 2
    if number == signal.SIGSTOP:
        process.send_signal(signal.SIGCONT)
        assert process.wait(45) == 1
        assert "told" in (log := shared.log_of(process)) and "UnavailableError" in log


def test_ctrl_c_withdraws_a_waiting_request(shared):
    process = holder(shared, "import signal; signal.signal(2, signal.default_int_handler)" + HOLDS_AND_WAITS)
    (in_line,) = waiting(shared)
    process.send_signal(signal.SIGINT)
    shared.wait_idle()
    assert shared.events(in_line.id)[-1]["reason"] == "withdrawn"


def test_a_process_that_exits_without_close_gives_its_grants_back(shared):
    script = """
import threading
granted = threading.Event()
def hold():
    with client.admit("chat", resources={"lock": 1}):
        granted.set()
        time.sleep(300)
threading.Thread(target=hold, daemon=True).start()
granted.wait()
"""
    process = holder(shared, script)
    assert (process.wait(45), shared.log_of(process)) == (0, "")
    assert use(shared.client, resources=LOCK, max_wait=30).node == "a"


def test_a_forked_child_has_its_own_grants_and_leaves_its_parents_alone(shared):
    script = """
with client.admit("chat", resources={"lock": 1}) as grant:
    if os.fork() == 0:
        with client.admit("chat", resources={"slots": 1}):
            sys.exit(0)
    assert os.wait()[1] == 0
    print(client.why(grant.job).state, grant.stopping)
"""
    process = holder(shared, script)
    assert (process.wait(45), shared.log_of(process).splitlines()[-1]) == (0, "running False")


def test_close_ends_waiting_requests_and_stops_holders(shared):
    client = Client(shared.url)
    with client.admit("chat", resources=LOCK) as grant, ThreadPoolExecutor() as threads:
        blocked = threads.submit(use, client, resources=LOCK)
        waiting(shared)
        client.close()
        assert grant.stopping and isinstance(blocked.exception(45), UnavailableError)


def test_an_async_holder_is_told_in_its_own_loop(shared):
    async def main():
        told = asyncio.get_running_loop().create_future()
        async with (
            AsyncClient(shared.url) as client,
            client.admit(
                "chat", resources=LOCK, on_stop=lambda: told.set_result(threading.get_ident())
            ) as grant,
        ):
            shared.client.evict(grant.job)
            assert (await told, grant.stopping) == (threading.get_ident(), True)

    asyncio.run(main())


def test_cancellations_and_timeouts_that_race_with_the_admission_leak_nothing(shared):
    chance, ends = random.Random(1), Counter()

    async def request(client, max_wait):
        async with client.admit("races", resources={"slots": 4}, max_wait=max_wait):
            await asyncio.sleep(0.001)

    async def race(client, usual_s):
        task = asyncio.create_task(request(client, chance.choice([None, None, "1ms"])))
        await asyncio.wait([task], timeout=chance.uniform(0, 3 * usual_s))
        for _ in range(chance.randint(1, 3)):  # a later one hits the release
            task.cancel()
            await asyncio.sleep(0)
        (end,) = await asyncio.gather(task, return_exceptions=True)
        ends[type(end)] += 1

    async def main():
        async with AsyncClient(shared.url) as client:
            for _ in range(100):
                began = time.monotonic()
                await request(client, None)
                await asyncio.gather(*(race(client, time.monotonic() - began) for _ in range(6)))
            async with client.admit("races", resources={"slots": 8}, members=2, max_wait=30):
                assert len(shared.client.jobs()) == 1

    asyncio.run(main())
    assert ends.keys() <= {type(None), asyncio.CancelledError, WaitTimeoutError}
    last = {event["job"]: event for event in shared.events() if event.get("queue") == "races"}.values()
    assert {"withdrawn", "failed", "finished"} <= {end.get("outcome") or end.get("reason") for end in last}


def test_thousands_of_tasks_share_one_client_and_never_overrun_a_node(shared):
    inside, most = Counter(), Counter()

    async def request(client):
        async with client.admit("crowd", resources=SLOT) as grant:
            inside[grant.node] += 1
            most[grant.node] = max(most[grant.node], inside[grant.node])
            await asyncio.sleep(0.001)
            inside[grant.node] -= 1
        return grant.token

    async def main():
        connections = shared.redis.info()["total_connections_received"]
        async with AsyncClient(shared.url) as client:
            tokens = await asyncio.gather(*(request(client) for _ in range(3000)))
        assert len(set(tokens)) == 3000
        assert shared.redis.info()["total_connections_received"] - connections < 10

    asyncio.run(main())
    assert 1 < max(most.values()) <= 8


def test_with_no_scheduler_max_wait_still_holds_and_nothing_is_granted_later(pool):
    with pytest.raises(WaitTimeoutError, match="is a scheduler running"):
        use(pool.client, resources=LOCK, max_wait=0)
    pool.start(PATIENT)
    assert use(pool.client, resources=LOCK, max_wait=30).node == "a"


def test_grants_requests_and_releases_outlast_a_restart_of_redis(pool):
    pool.start(CONFIG)
    client = pool.client
    with ExitStack() as held, ThreadPoolExecutor() as threads:
        kept = held.enter_context(client.admit("chat", resources=SLOT))
        wary = held.enter_context(client.admit("wary", resources=SLOT))
        with client.admit("chat", resources=LOCK):
            follower = threads.submit(use, client, resources=LOCK)
            waiting(pool)
            pool.server.stop()
            with pytest.raises(UnavailableError, match="cannot reach Redis"):
                use(client, resources=SLOT)
        wait_for(lambda: wary.stopping)
        pool.server.start()
        assert (follower.result(45).node, kept.stopping) == ("a", False)
    pool.wait_idle()
    assert {event["outcome"] for event in pool.events() if "outcome" in event} == {"finished"}


def test_notices_that_were_lost_with_a_connection_are_made_up_for(shared):
    def cut_listeners():
        for connection in shared.redis.client_list():
            if connection["cmd"] == "blmpop":
                shared.redis.client_kill_filter(_id=connection["id"])

    script = """
with client.admit("chat", resources={"slots": 1}) as first, client.admit("chat", resources={"lock": 1}):
    while not first.stopping:
        time.sleep(0.01)
"""
    with shared.client.admit("chat", resources=LOCK):
        process = holder(shared, script)
        (in_line,) = waiting(shared)
        process.send_signal(signal.SIGSTOP)
        cut_listeners()
    shared.client.evict(next(job.id for job in shared.client.jobs() if job.resources == SLOT))
    wait_for(lambda: "job_admitted" in shared.story(in_line.id))
    shared.redis.delete(*shared.redis.keys("admitq:wake:*"))
    process.send_signal(signal.SIGCONT)
    assert process.wait(45) == 0


def test_a_redis_that_comes_back_empty_stops_every_holder(pool):
    pool.start(PATIENT)
    with pool.client.admit("chat", resources=LOCK) as grant:
        pool.redis.flushall()
        wait_for(lambda: grant.stopping)
    assert use(pool.client, resources=LOCK, max_wait=40).node == "a"


def test_a_full_redis_refuses_requests_and_still_takes_releases(shared):
    try:
        with shared.client.admit("chat", resources=LOCK):
            shared.redis.config_set("maxmemory", 1)
            with pytest.raises(UnavailableError, match="full"):
                use(shared.client, resources=SLOT)
        shared.wait_idle()
    finally:
        shared.redis.config_set("maxmemory", 0)


def test_a_release_that_redis_has_lost_is_sent_again(pool):
    scheduler = pool.scheduler(PATIENT)
    with pool.client.admit("chat", resources=SLOT):
        with pool.client.admit("chat", resources=LOCK) as grant:
            wait_for(lambda: "job_started" in pool.story(grant.job))
            scheduler.kill()
            scheduler.wait()
        # As in a failover: the last write is gone, and so are the connections.
        pool.redis.xtrim("admitq:inbox", 0, approximate=False)
        pool.redis.delete("admitq:leader")
        pool.redis.client_kill_filter(_type="normal")
        pool.scheduler()
        assert use(pool.client, resources=LOCK, max_wait=30).node == "a"
