-- The prelude of every script that touches RQ's keys. ARGV[1] is RQ's key prefix.
-- Capitals such as INBOX, which no file defines, are the keys that keys.py lists as IN_LUA.
--
-- A job's hash has these fields beside RQ's:
--   admitq_options  its options, as JSON
--   admitq_actor    who made it
--   admitq_name     its function's or program's name, unless its description starts with that
--   admitq_timeout  whether its timeout was named or is a default, where the number would mislead
--   admitq_retries  the max of its Retry, of which RQ keeps only what is left
--   admitq_call     a task's function and arguments, as JSON
--   admitq_result   what that returned, if it is JSON
--   admitq_ticket   the id of the enqueue command that announced it
--   admitq_seen     the enqueued_at that was announced; then "!" once the sweep has passed its list
--                   entry, or "?" if the sweep passed it over
--   admitq_after    what it waits for by --after and --after-any, until that is over
--   admitq_grant    the token of the grant that has started it
--   admitq_done     "TOKEN OUTCOME TICKET" of the last run that ended
local RQ = ARGV[1]
local NEAR = 1000

-- A script whose first write frees memory runs to its end on a full Redis.
redis.call('DEL', NOTHING)

local function job_key(id) return RQ .. ':job:' .. id end
local function dependencies_key(id) return job_key(':' .. id) .. ':dependencies' end
local function list_key(queue) return RQ .. ':queue:' .. queue end

local function read_job(id)
  local key = job_key(id)
  local f = redis.call('HMGET', key, 'status', 'origin', 'enqueued_at',
    'admitq_ticket', 'admitq_seen', 'admitq_grant', 'admitq_done', 'dependency_id')
  local job = { id = id, key = key, status = f[1], queue = f[2], enqueued_at = f[3] or '-',
    ticket = f[4], seen = f[5], grant = f[6], depends = f[8] }
  job.announced = job.seen == job.enqueued_at or job.seen == job.enqueued_at .. '!'
  if f[7] then
    job.done_token, job.outcome, job.done_ticket = string.match(f[7], '^(%S+) (%S+) (.*)$')
    if job.outcome == 'requeued' or job.outcome == 'lost' then job.done_ticket = nil end
  end
  return job
end

-- LREM is linear, so an id deep inside a long list is left for the audit. False if it is surely absent.
local function unlist(queue, id)
  local key = list_key(queue)
  if redis.call('LINDEX', key, '0') == id then return redis.call('LPOP', key) end
  if redis.call('LLEN', key) <= 2 * NEAR or redis.call('LPOS', key, id, 'MAXLEN', NEAR) then
    return redis.call('LREM', key, '1', id) == 1
  end
  if redis.call('LPOS', key, id, 'RANK', -1, 'MAXLEN', NEAR) then redis.call('LREM', key, -1, id) end
  return true
end

local function forget_execution(queue, id, token)
  local execution = id .. ':' .. token
  redis.call('ZREM', RQ .. ':wip:' .. queue, execution)
  if redis.call('ZREM', RQ .. ':executions:' .. id, token) == 1 then
    local worker = redis.call('HGET', RQ .. ':execution:' .. execution, 'worker_name')
    if worker then redis.call('SREM', RQ .. ':worker:' .. worker .. ':executions', execution) end
  end
  redis.call('DEL', RQ .. ':execution:' .. execution)
end

local function put_back(job)
  -- Unswept again, or it would hide from the sweep what was pushed to the front before it.
  redis.call('HSET', job.key, 'status', 'queued', 'started_at', '', 'worker_name', '',
    'admitq_seen', job.enqueued_at)
  redis.call('HDEL', job.key, 'admitq_grant')
  redis.call('LPUSH', list_key(job.queue), job.id)
end

local function mark_cancelled(job)
  if job.status == 'queued' then unlist(job.queue, job.id) end
  redis.call('HSET', job.key, 'status', 'canceled')
  redis.call('ZADD', RQ .. ':canceled:' .. job.queue, redis.call('TIME')[1], job.id)
end
