"""Faults in a node's reconciliation, each played on its own. The world's checks run throughout."""

import pytest

from admitq.events import commands as c
from admitq.events.errors import UnavailableError
from admitq.events.store import beats, keys
from admitq.workers.node import mailbox
from admitq.workers.process import fence


def start(world, job_id="j", **options):
    world.enqueue(job_id, **options)
    world.until(lambda: world.starts(job_id))


def test_a_job_with_dependents_does_not_run_again_when_its_report_is_repeated(world):
    start(world)
    world.redis.sadd("rq:job:j:dependents", "other")
    world.until(lambda: world.events("job_started"))
    world.trap(mailbox.REPORT, "lost reply")
    world.settle()
    assert world.sprung
    assert (world.starts("j"), world.status("j")) == (1, "finished")


@pytest.mark.parametrize("plain", [True, False])
def test_a_repeated_report_adds_no_second_result_for_an_id_that_was_enqueued_again(world, plain):
    world.plain = plain
    start(world)
    world.enqueue("j")
    world.until(lambda: world.events("job_started"))
    world.scheduler.asleep_until = world.now + 2500
    world.trap(mailbox.REPORT if plain else fence._CONCLUDE, "lost reply")
    world.settle()
    assert world.sprung
    assert world.redis.xlen("rq:results:j") == 2


@pytest.mark.parametrize("then", ["its node dies", "its id is enqueued again"])
def test_a_job_that_is_deleted_while_it_runs_leaves_the_started_registry(world, then):
    start(world)
    world.delete_hash("j")
    world.node.crash() if then == "its node dies" else world.enqueue("j")
    world.settle()
    assert world.redis.zcard("rq:wip:a") == 0


def test_cancelling_a_running_job_also_cancels_its_next_enqueueing(world):
    world.lasts_ms = 60_000
    start(world)
    world.enqueue("j")
    world.users.send(c.Cancel, job="j")
    world.settle()
    assert (world.starts("j"), world.status("j")) == (1, "canceled")


def test_a_node_takes_a_grant_with_the_place_in_the_log_of_one_that_a_failover_undid(world):
    world.use_node(cpu=2, at_once=1)
    world.lasts_ms = 10_000
    start(world, "first")
    world.until(lambda: world.events("job_started"))
    world.stop_replica()
    world.enqueue("undone")
    world.until(lambda: len(world.node.agent.reconciler._waiting) == 1)
    world.failover()
    world.enqueue("later")
    world.settle()
    assert (world.starts("undone"), world.status("later")) == (0, "finished")


def test_a_node_joins_even_if_a_failover_loses_its_join_as_it_connects(world):
    world.actors.remove(world.scheduler)

    def stop_replica_after_the_first_beat():
        world.stop_replica()
        world.trap(keys.TAKEN, world.failover)

    world.trap(keys.INBOX, stop_replica_after_the_first_beat)
    world.until(lambda: world.rewound)
    world.actors.append(world.scheduler)
    world.enqueue("j")
    world.settle()
    assert world.status("j") == "finished"


def test_mail_that_arrives_after_its_job_has_ended_does_not_start_it_again(world):
    start(world)
    wire = world.node.agent.reconciler._mailbox.wire
    world.node.asleep_until = world.now + 2000
    world.users.send(c.Apply, config={"pool": {"node_timeout": "10s"}})
    world.users.send(c.Apply, config={"pool": {"node_timeout": "10s", "stop_grace": "5s"}})
    world.until(wire.readable)
    wire._arrives_at = world.now + 5000
    world.stall(7000)
    assert (world.starts("j"), world.status("j")) == (1, "finished")


def test_mail_from_before_a_failover_does_not_overrun_the_node(world):
    world.use_node(cpu=1)
    world.lasts_ms = 5000
    world.until(lambda: world.events("node_joined"))
    world.stop_replica()
    members = world.node.agent.reconciler
    world.actors.remove(world.node)
    world.enqueue("undone")
    world.until(members._mailbox.wire.readable)
    world.failover()
    world.enqueue("later")
    world.until(lambda: world.events("job_admitted"))
    members.reconcile(repeat=False)
    members.receive(members._mailbox.collect())
    members.dispatch()
    assert (world.starts("undone"), world.starts("later")) == (0, 1)


def test_a_node_that_stalls_past_its_lease_does_not_start_a_job_that_must_not_overlap(world):
    world.first_config["pool"]["on_disconnect"] = "stop"
    world.use_node(cpu=2, at_once=1)
    start(world, "first")
    world.enqueue("second")
    world.until(lambda: world.node.agent.reconciler._waiting)
    world.actors.remove(world.scheduler)
    world.trap(mailbox._FETCH, lambda: world.stall(2500))
    world.until(lambda: world.sprung)
    assert world.starts("second") == 0
    world.actors.append(world.scheduler)
    world.settle()
    assert world.status("second") == "finished"


def test_the_late_last_heartbeat_of_a_dead_worker_does_not_keep_its_successor_out(world):
    world.until(lambda: world.events("node_joined"))
    world.trap(beats._BEAT, "late request")
    world.until(lambda: world.sprung)
    late = world.in_flight.pop()
    world.node.crash()
    world.node.asleep_until = 0
    world.trap("TIME", lambda: None)
    world.trap(keys.BEATS, lambda: world.execute(late) and None)
    world.actors.remove(world.scheduler)
    world.until(lambda: world.sprung)
    world.actors.append(world.scheduler)
    world.until(lambda: len(world.events("node_joined")) == 2)


def test_a_job_runs_if_a_failover_undoes_the_deletion_for_which_its_node_skipped_it(world):
    world.until(lambda: world.events("node_joined"))
    world.actors.remove(world.node)
    world.enqueue("j")
    world.until(lambda: world.events("job_admitted"))
    world.stop_replica()
    world.delete_hash("j")
    world.actors = [world.node]
    world.until(lambda: world.redis.xlen(keys.INBOX))
    world.failover()
    world.actors.append(world.scheduler)
    world.settle()
    assert (world.starts("j"), world.status("j")) == (1, "finished")


def test_a_repeated_report_adds_no_second_result_after_the_hash_was_deleted_and_made_anew(world):
    start(world)
    world.until(lambda: world.events("job_started"))
    world.actors.remove(world.scheduler)
    world.trap(mailbox.REPORT, "lost reply")
    world.until(lambda: world.sprung)
    world.delete_hash("j")
    world.enqueue("j")
    world.stall(1000)
    assert world.redis.xlen("rq:results:j") == 1


def test_a_job_runs_again_if_its_own_report_is_read_only_after_the_failover_that_undid_it(world):
    world.plain = False
    start(world)
    world.until(lambda: world.events("job_started"))
    world.stop_replica()
    (process,), connection = world.node.processes, world.node.agent._connection
    world.now += world.lasts_ms
    process.step()
    world.failover()
    connection.lose(UnavailableError("gone"))
    connection.heartbeat()
    world.settle()
    assert (world.starts("j"), world.status("j")) == (2, "finished")
