"""What a new version of RQ has changed, of all that admitq assumes. Run it before widening the pin."""

import ast
import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest
import rq
from redis import Redis

import admitq
from admitq.workers.process.rq_worker import JobWorker
from admitq.workers.rq_contract import OVERRIDDEN, PRIVATE, SKIPPED_BY_REPORTS, SKIPPED_BY_STENCILS
from admitq.workers.upkeep.opaque import OpaqueJob
from support import jobs
from support.pool import LivePool, wait_for
from support.rq_pool import RQ

ROOT = Path(__file__).parents[2]
SIGNATURES = Path(__file__).with_name("rq_signatures.txt")
TABLES = PRIVATE, OVERRIDDEN, SKIPPED_BY_REPORTS, SKIPPED_BY_STENCILS
LISTED = sorted({(owner, name) for table in TABLES for owner in table for name in table[owner].split()})
NOT_RQS = {"_exit", "_local"}  # of `os`, and of asyncio's policy


def describe(owner, name):
    """One line of rq_signatures.txt. Annotations are left out, since they change no call."""
    found = resolve_name(owner)
    if not hasattr(found, name):
        sources = (inspect.getsource(base) for base in inspect.getmro(found)[:-1])
        is_set = any(re.search(rf"self\.{name}\b(:.*)? = ", source) for source in sources)
        return f"{owner}.{name}: {'attribute' if is_set else 'GONE'}"
    if not inspect.isroutine(value := getattr(found, name)):
        return f"{owner}.{name}: {type(value).__name__}"
    bare = [one.replace(annotation=one.empty) for one in inspect.signature(value).parameters.values()]
    return f"{owner}.{name}{inspect.Signature(bare)}"


def test_the_listed_names_have_the_recorded_signatures():
    assert [describe(owner, name) for owner, name in LISTED] == SIGNATURES.read_text().splitlines()


@pytest.mark.parametrize(
    ("owner", "subclasses"),
    [
        ("rq.job.Job", [admitq.Job, OpaqueJob]),
        ("rq.Queue", [admitq.Queue]),
        ("rq.Worker", [admitq.Worker, JobWorker]),
    ],
)
def test_the_overrides_are_those_listed(owner, subclasses):
    """It also fails when RQ gains a method whose name a subclass has taken."""
    overridden = {
        name
        for subclass in subclasses
        for name, value in vars(subclass).items()
        if isinstance(value, property | classmethod) or inspect.isfunction(value)
        if hasattr(resolve_name(owner), name)
    }
    assert overridden == set(OVERRIDDEN[owner].split())


def private_names(tree, *, own_self=True):
    """`own_self`: in a class that does not extend RQ, what `self` has is that class's own."""
    if isinstance(tree, ast.ClassDef) and own_self:
        own_self = not any(re.search("(Job|Queue|Worker)$", ast.unparse(base)) for base in tree.bases)
    match tree:
        case ast.Attribute(value=ast.Name(id="self")) if own_self:
            pass
        case ast.Attribute(attr=name) | ast.alias(name=name) | ast.Constant(value=str(name)):
            yield name
        case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()) if not own_self:
            yield name
    for child in ast.iter_child_nodes(tree):
        yield from private_names(child, own_self=own_self)


def names_in(paths, **how):
    names = (name for path in paths for name in private_names(ast.parse(path.read_text()), **how))
    return {name for name in names if re.fullmatch(r"_[a-z]\w*", name)}


def test_the_private_names_in_the_source_are_those_listed():
    ours = [path for top in ("src", "workers") for path in (ROOT / top).rglob("*.py")]
    used = names_in(ours) & names_in(Path(rq.__file__).parent.rglob("*.py"), own_self=False)
    assert used - NOT_RQS == {name for _, name in LISTED if not name.startswith("__") and name[0] == "_"}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Its Redis also has a stock worker of the same name, in database 1."""
    with LivePool(tmp_path_factory.mktemp("contract")) as live:
        url = live.url.rpartition("/")[0] + "/1"
        live.spawn([*RQ, "worker", "--url", url, "--name", "n1"])
        live.start(n1="cpu=1")
        with Redis.from_url(url) as live.stock:
            yield live


def keys_of(job):
    """Whatever RQ's keys hold about the job, less what differs between any two runs."""
    redis, found = job.connection, {}
    tokens = [token.decode() for token in redis.zrange(f"rq:executions:{job.id}", 0, -1)]

    def plain(word):
        text = word.decode(errors="replace")
        for token in tokens:
            text = text.replace(token, "TOKEN")
        text = re.sub(r"^\d{4}-\d\d-\d\dT[\d:]{8}\.\d{6}Z$", "TIME", text)
        return re.sub(r"^\d{10}(\.\d+)?$", "SECONDS", text)

    for key in redis.scan_iter("rq:*"):
        kind = redis.type(key)
        if job.id.encode() not in key:
            read = {b"zset": ("ZRANGE", 0, -1), b"set": ("SMEMBERS",), b"list": ("LRANGE", 0, -1)}.get(kind)
            members = redis.execute_command(read[0], key, *read[1:]) if read else []
            content = sorted(plain(member) for member in members if job.id.encode() in member)
        elif kind == b"zset":
            content = [plain(member) for member in redis.zrange(key, 0, -1)]
        else:
            fields = redis.hgetall(key) if kind == b"hash" else redis.xrange(key)[0][1]
            # RQ reads a missing field as an empty one.
            content = {
                name: "TOKEN" if name == b"execution_id" else plain(value)
                for name, value in fields.items()
                if value and not name.startswith(b"admitq_")
            }
        if content:
            found[plain(key)] = kind, content
    return found


def lifetimes(job):
    """In hundreds of seconds."""
    redis, now_s = job.connection, job.connection.time()[0]
    ttls = [redis.ttl(key) for key in (job.key, f"rq:results:{job.id}")]
    score = redis.zscore("rq:finished:default", job.id)
    return [ttl if ttl < 0 else round(ttl, -2) for ttl in ttls], score and round(score - now_s, -2)


@pytest.mark.parametrize(("ttl_s", "result"), [(900, "done"), (900, None), (-1, "done"), (0, "done")])
def test_a_nodes_reports_write_the_keys_that_a_stock_worker_writes(pool, name, gate, ttl_s, result):
    queues = rq.Queue(connection=pool.stock), pool.queue()
    stock, ours = (queue.enqueue(jobs.hold, gate, result, job_id=name, result_ttl=ttl_s) for queue in queues)
    wait_for(lambda: len(jobs.starts_of(gate)) == 2 and ours.get_executions(), "both to run")
    running = keys_of(stock), keys_of(ours)
    gate.touch()
    wait_for(lambda: not any(queue.connection.zcard("rq:wip:default") for queue in queues), "both to end")
    assert f"rq:execution:{name}:TOKEN" in running[0]
    assert running[1] == running[0]
    assert keys_of(ours) == keys_of(stock)
    assert lifetimes(ours) == lifetimes(stock)
