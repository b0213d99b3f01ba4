-- A batch of a node's reports. Each writes RQ's keys and tells the scheduler, or does neither.
-- Repeating one is harmless.
--
-- ARGV  6 a new token, if the node would take offered jobs,
--       7.. ten values for each report: kind, field, queue, "1" if its start is still untold, five details,
--       and what the run used as JSON (or nothing). The details are
--         finished  result TTL, encoded result, "STARTED ENDED" as timestamps, the same in Unix seconds,
--                   and protocol.py's `Terms` as JSON (or nothing)
--         failed    the same, with the failure's TTL and the encoded traceback
--         member    outcome, traceback, cause
--         running, skipped, requeued, lost, cancelled  nothing
-- Returns the fields of the ends that are left to RQ's code, for which nothing is written,
-- and the jobs that it has taken, as fetch.lua gives them.
local NOW_S = redis.call('TIME')[1] -- a node's own clock may be wrong

local function running(job)
  if job.verdict then return end
  if job.grant ~= job.token then
    take(job)
    mark_started(job)
  end
  local execution, now = job.id .. ':' .. job.token, NOW_S
  redis.call('HSET', RQ .. ':execution:' .. execution, 'id', job.token, 'job_id', job.id,
    'created_at', now, 'last_heartbeat', now, 'worker_name', NODE)
  redis.call('ZADD', RQ .. ':executions:' .. job.id, '+inf', job.token)
  redis.call('SADD', RQ .. ':worker:' .. NODE .. ':executions', execution)
end

local function add_result(job, ttl, kind, name, value, seconds)
  local results = RQ .. ':results:' .. job.id
  local began, ended = string.match(seconds, '(%S+) (%S+)')
  local entry = { 'type', kind, 'worker_name', NODE, 'execution_id', job.token,
    'execution_started_at', began, 'execution_ended_at', ended }
  if value ~= '' then entry[11], entry[12] = name, value end
  -- Redis gives a new stream 4 KB, and a copy only what it needs.
  redis.call('XADD', NOTHING, '*', unpack(entry))
  if redis.call('COPY', NOTHING, results) == 0 then
    redis.call('XADD', results, 'MAXLEN', '~', '10', '*', unpack(entry))
  end
  redis.call('DEL', NOTHING)
  if ttl == '-1' then redis.call('PERSIST', results) else redis.call('EXPIRE', results, ttl) end
end

local function mark_ended(job, outcome, stamps, name, value)
  local started_at, ended_at = string.match(stamps, '(%S+) (%S+)')
  redis.call('HSET', job.key, name, value, 'started_at', started_at, 'ended_at', ended_at,
    'last_heartbeat', ended_at, 'worker_name', NODE, 'admitq_done', done(job, outcome))
end

local function keep(job, outcome, ttl, forever)
  redis.call('ZADD', RQ .. ':' .. outcome .. ':' .. job.queue,
    ttl == '-1' and forever or string.format('%d', NOW_S + ttl), job.id)
  if ttl == '-1' then return redis.call('PERSIST', job.key) end
  redis.call('EXPIRE', job.key, ttl)
  if job.awaited then redis.call('EXPIRE', job.key .. ':dependents', ttl) end
  if job.depends then redis.call('EXPIRE', dependencies_key(job.id), ttl) end
end

local function finished(job, ttl, value, stamps, seconds)
  if ttl ~= '0' then add_result(job, ttl, '1', 'return_value', value, seconds) end
  if job.verdict == 'replaced' then
    return redis.call('HSET', job.key, 'admitq_done', done(job, 'finished'))
  end
  if job.verdict == 'cancelled' then redis.call('ZREM', RQ .. ':canceled:' .. job.queue, job.id) end
  take(job)
  if ttl == '0' then
    return redis.call('DEL', job.key, RQ .. ':results:' .. job.id, job.key .. ':dependents', dependencies_key(job.id))
  end
  mark_ended(job, 'finished', stamps, 'status', 'finished')
  keep(job, 'finished', ttl, '+inf')
end

local function failed(job, terms, plan, ttl, value, stamps, seconds)
  take(job)
  redis.call('HDEL', job.key, 'admitq_grant')
  if plan.retry then
    job.retries = true
    mark_ended(job, 'failed', stamps, 'retries_left', string.format('%d', terms.retries_left))
    if job.grant ~= job.token then redis.call('PERSIST', job.key) end
    if plan.notice then schedule(plan.retry, terms.due_s, plan.notice) end
  else
    add_result(job, ttl, '2', 'exc_string', value, seconds)
    mark_ended(job, 'failed', stamps, 'status', 'failed')
    keep(job, 'failed', ttl, '-1')
  end
end

local function unfinished(job, outcome)
  if outcome == 'cancelled' then
    mark_cancelled(job)
  elseif job.status == 'started' then
    put_back(job)
  end
  redis.call('HSET', job.key, 'admitq_done', done(job, outcome))
  return outcome
end

-- Its cause is gone if a failover has undone it, and then the job must still run.
local function skipped(job)
  if not take(job) then return 'missing' end
  put_back(job)
  redis.call('HSET', job.key, 'admitq_done', done(job, 'requeued'))
  return 'requeued'
end

local NONE = {}
local left_to_rq, taken = {}, {}

local function plan_for(job, outcome, terms)
  if outcome == 'failed' and job.verdict then return nil end
  if terms.retries_left then return plan_retry(job, terms) end
  job.awaited = redis.call('EXISTS', job.key .. ':dependents') == 1
  if not job.awaited then return NONE end
  return not (job.verdict or terms.watched) and plan_dependents(job, outcome)
end

-- False if it is left to RQ's code.
local function ended(job, outcome, at)
  local terms = ARGV[at + 8] == '' and NONE or cjson.decode(ARGV[at + 8])
  local plan = plan_for(job, outcome, terms)
  if not plan then return false end
  if outcome == 'failed' then
    failed(job, terms, plan, unpack(ARGV, at + 4, at + 7))
  elseif job.queue then
    finished(job, unpack(ARGV, at + 4, at + 7))
  end
  if job.grant or job.verdict then forget_execution(ARGV[at + 2], job.id, job.token) end
  local follower = ARGV[6] ~= '' and not (job.verdict or plan.notice)
    and next_in_line(ARGV[at + 2], #taken == 0 and ARGV[6] or ARGV[6] .. '-' .. #taken, outcome, plan)
  local inbox_id = tell_end(job, outcome, ARGV[at + 3] == '1', terms.cause, ARGV[at + 9], follower)
  for _, sequel in ipairs(plan) do
    if not plan.retry then
      redis.call('SREM', job.key .. ':dependents', sequel.id)
      redis.call('ZREM', RQ .. ':deferred:' .. sequel.queue, sequel.id)
    end
    inbox_id = enqueue(sequel)
  end
  if follower then
    told(inbox_id)
    local field = follower.token .. '\n0\n' .. follower.id .. '\n' .. follower.granted_ticket
    taken[#taken + 1] = { field, follower.row, hash_of(follower) }
  end
  return true
end

for at = 7, #ARGV, 10 do
  local kind, job = ARGV[at], open_grant(ARGV[at + 1])
  if not job then
    -- stale
  elseif kind == 'running' then
    running(job)
    tell(job, 'start', '')
  elseif job.rank ~= '0' then
    local outcome = kind == 'member' and ARGV[at + 4] or 'requeued'
    local key = GANG_PREFIX .. job.token
    -- The cause goes to rank 0, which tells the scheduler the one that came first.
    redis.call('XADD', key, '*', 'rank', job.rank, 'outcome', outcome, 'text', ARGV[at + 5], 'cause', ARGV[at + 6])
    redis.call('EXPIRE', key, 30 * 86400)
    tell_end(job, kind == 'lost' and kind or outcome, false, nil, ARGV[at + 9])
  elseif (kind == 'finished' or kind == 'failed') and not job.ended then
    if not ended(job, kind, at) then left_to_rq[#left_to_rq + 1] = ARGV[at + 1] end
  else
    local outcome = job.verdict or (kind == 'skipped' and skipped(job) or unfinished(job, kind))
    local cause = kind == 'failed' and cjson.decode(ARGV[at + 8]).cause
    if job.grant or job.verdict then forget_execution(ARGV[at + 2], job.id, job.token) end
    tell_end(job, outcome, ARGV[at + 3] == '1', cause, ARGV[at + 9])
  end
end
return { left_to_rq, taken }
