"""Every key that admitq keeps. A pool is one Redis database."""

from admitq.events import views

LOG = "admitq:log"  # stream: one entry for each event
INBOX = "admitq:inbox"  # stream: the commands that no commit has taken yet
HEAD = "admitq:head"  # hash: the last commit's seq, token and inbox cursor
LEADER = "admitq:leader"  # string: the term's token and the scheduler's name, with the lease as its TTL
FAULT = "admitq:fault"  # string: what the leader leaves out after a fault in admitq, for as long as it does
BEATS = "admitq:beats"  # hash: each agent's and holder's last heartbeat, or a lease's last renewal
OFFER = "admitq:offer"  # hash: the terms on which nodes may take the jobs of OFFERED
OFFERED = "admitq:offer:jobs"  # list: the jobs that are sure to start next
VACANCIES = "admitq:offer:room"  # hash: for a few kinds of job, where the next would start
TAKEN = "admitq:offer:taken"  # hash: the token of each take, and a vacancy's row, until the leader has heard
CHORES = "admitq:chores"  # list: what RQ's keys still need
RQ_QUEUES = "admitq:rq-queues"  # set: RQ queues with jobs of ours that have not reached the inbox yet
SNAPSHOTS = "admitq:snapshots"  # hash: each snapshot's header, by seq
ARCHIVE = "admitq:archive"  # hash: the archive's id, the last seq in it, and the hash chain there
RECORDS = "admitq:records"  # hash: each ended job's record
RECORD_COUNTS = "admitq:records:counts"  # hash: for each outcome, how many there are and ever were
RECORDS_OF = "admitq:records:"  # before an outcome
BUNDLES = "admitq:bundles"  # sorted set: folders' copies, by the microsecond until which each is held
ARRAYS = "admitq:arrays"  # hash: each array's indexes and description, by its id
WAITS = "admitq:waits"  # hash: what each job or array awaits by --after and --after-any
TASK_TIMES = "admitq:task-times"  # hash: until when each task's due times have been handled
TASK_LAST = "admitq:task-last"  # hash: each task's last job
NOTHING = "admitq:nothing"  # never left set: deleting it first lets a script finish on a full Redis

INDEX_SPAN = 2048
LENT = "+lent-"  # in the holder's id of a leased grant, after the id of its lender


def view(table: str) -> str:
    return f"admitq:{table}"


def wake(agent: str) -> str:
    """List: a blank for each commit, then an agent's changed grants or the events of a holder's requests."""
    return f"admitq:wake:{agent.partition(LENT)[0]}"


def grant_lease(token: str) -> str:
    """String: the job, holder and length of a grant's lease."""
    return f"admitq:grant-lease:{token}"


def records(outcome: str) -> str:
    """Sorted set: the buckets of the jobs that ended so. `:N` after it is one, and `:index:ERA` an index."""
    return RECORDS_OF + outcome


def succeeded(wait: str) -> str:
    """Set: the jobs whose success a wait has seen."""
    return f"admitq:succeeded:{wait}"


def task_jobs(task: str) -> str:
    """Set: a task's jobs that may still live."""
    return f"admitq:task-jobs:{task}"


def task_key(task: str, digest: str) -> str:
    """String: the job that an idempotency key has made. It expires."""
    return f"admitq:task-key:{task}:{digest}"


def reply(command: str) -> str:
    return f"admitq:reply:{command}"


def index(bucket: int) -> str:
    """Set: the jobs that have an event with `seq // INDEX_SPAN == bucket`."""
    return f"admitq:index:{bucket}"


def snapshot(name: int | str) -> str:
    """List: a snapshot in chunks."""
    return f"admitq:snapshot:{name}"


def gang(token: str) -> str:
    """Stream: a gang's rendezvous port, and how its members ended."""
    return f"admitq:gang:{token}"


def live_use(node: str) -> str:
    """String: what the node's running jobs have used so far."""
    return f"admitq:use:{node}"


def progress(token: str) -> str:
    """Hash: the progress of each member that has any, by rank."""
    return f"admitq:progress:{token}"


def output(job: str) -> str:
    """Stream: the end of what a submitted command printed."""
    return f"admitq:output:{job}"


def bundle(name: str) -> str:
    """List: a folder's copy, as a compressed tar in pieces."""
    return f"admitq:bundle:{name}"


def bundle_jobs(name: str) -> str:
    """List: the ids of the jobs that run in that copy."""
    return f"admitq:bundle:{name}:jobs"


def output_reader(job: str) -> str:
    """String: how far `admitq run` has read that stream. It expires when the reader has gone."""
    return f"admitq:output-reader:{job}"


def output_writer(writer: str) -> str:
    """String: how many bytes one process has added to such a stream, so that none is added twice."""
    return f"admitq:output-writer:{writer}"


TERMINALS = "admitq:terminals"  # set: the jobs that end when their terminal's client has gone


def terminal(job: str, listener: str) -> str:
    """Channel, to the "client" or the "node". It has RQ's prefix, which a pool's ACL allows already."""
    return f"rq:pubsub:admitq:terminal:{job}:{listener}"


def samples(span: str) -> str:
    """Stream: the queues' use and backlog over the last hour or day."""
    return f"admitq:samples:{span}"


CALLBACKS = "admitq:callbacks"  # sorted set: the failure callbacks that no node has called yet, by time


def callback(debt: bytes) -> bytes:
    """Hash: a copy of the job that is owed this callback, as it was when it failed."""
    return b"admitq:callback:" + debt


# What a Lua script may name without being passed it.
IN_LUA = {
    "INBOX": INBOX,
    "BEATS": BEATS,
    "LEADER": LEADER,
    "OFFER": OFFER,
    "OFFERED": OFFERED,
    "TAKEN": TAKEN,
    "VACANCIES": VACANCIES,
    "CHORES": CHORES,
    "RECORDS": RECORDS,
    "RECORD_COUNTS": RECORD_COUNTS,
    "RECORDS_OF": RECORDS_OF,
    "CALLBACKS": CALLBACKS,
    "NOTHING": NOTHING,
    "WAITS": WAITS,
    "RQ_QUEUES": RQ_QUEUES,
    "WAITING": view(views.WAITING),
    "RUNNING": view(views.RUNNING),
    "GRANTS_PREFIX": view(views.grants_table("")),
    "WAKE_PREFIX": wake(""),
    "GANG_PREFIX": gang(""),
    "CALLBACK_PREFIX": callback(b"").decode(),
}
