-- A batch of a node's reports. Each writes RQ's keys and tells the scheduler, or does neither.
-- Repeating one is harmless.
--
-- ARGV  6 a new token, if the node would take offered jobs,
--       7.. ten values for each report: kind, field, queue, "1" if its start is still untold, five details,
--       and what the run used as JSON (or nothing). The details are
--         finished  result TTL, encoded result, "STARTED ENDED" as timestamps, the same in Unix seconds
--         member    outcome, traceback, cause
--         running, skipped, requeued, lost, cancelled  nothing
-- Returns the fields of the finished jobs that have dependents, for which nothing is written,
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

local function finished(job, ttl, value, stamps, seconds)
  local results = RQ .. ':results:' .. job.id
  local started_at, ended_at = string.match(stamps, '(%S+) (%S+)')
  local began, ended = string.match(seconds, '(%S+) (%S+)')
  if ttl ~= '0' then
    local entry = { 'type', '1', 'worker_name', NODE, 'execution_id', job.token,
      'execution_started_at', began, 'execution_ended_at', ended }
    if value ~= '' then entry[11], entry[12] = 'return_value', value end
    -- Redis gives a new stream 4 KB, and a copy only what it needs.
    redis.call('XADD', NOTHING, '*', unpack(entry))
    if redis.call('COPY', NOTHING, results) == 0 then
      redis.call('XADD', results, 'MAXLEN', '~', '10', '*', unpack(entry))
    end
    redis.call('DEL', NOTHING)
    if ttl == '-1' then redis.call('PERSIST', results) else redis.call('EXPIRE', results, ttl) end
  end
  if job.verdict == 'replaced' then
    return redis.call('HSET', job.key, 'admitq_done', done(job, 'finished'))
  end
  if job.verdict == 'cancelled' then redis.call('ZREM', RQ .. ':canceled:' .. job.queue, job.id) end
  take(job)
  if ttl == '0' then return redis.call('DEL', job.key, results) end
  redis.call('HSET', job.key, 'status', 'finished', 'started_at', started_at, 'ended_at', ended_at,
    'last_heartbeat', ended_at, 'worker_name', NODE, 'admitq_done', done(job, 'finished'))
  if ttl == '-1' then redis.call('PERSIST', job.key) else redis.call('EXPIRE', job.key, ttl) end
  redis.call('ZADD', RQ .. ':finished:' .. job.queue,
    ttl == '-1' and '+inf' or string.format('%d', NOW_S + ttl), job.id)
end

local function unfinished(job, outcome)
  if job.verdict then return job.verdict end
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

local with_dependents, taken = {}, {}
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
  elseif kind == 'finished' and not job.ended and redis.call('EXISTS', job.key .. ':dependents') == 1 then
    with_dependents[#with_dependents + 1] = ARGV[at + 1]
  else
    local outcome = kind
    if job.ended then
      outcome = job.verdict
    elseif kind == 'finished' then
      if job.queue then finished(job, ARGV[at + 4], ARGV[at + 5], ARGV[at + 6], ARGV[at + 7]) end
    elseif kind == 'skipped' then
      outcome = job.verdict or skipped(job)
    else
      outcome = unfinished(job, kind)
    end
    if job.grant or job.verdict then forget_execution(ARGV[at + 2], job.id, job.token) end
    local follower = ARGV[6] ~= '' and kind == 'finished' and not job.verdict
      and next_in_line(ARGV[at + 2], #taken == 0 and ARGV[6] or ARGV[6] .. '-' .. #taken)
    local inbox_id = tell_end(job, outcome, ARGV[at + 3] == '1', nil, ARGV[at + 9], follower)
    if follower then
      told(inbox_id)
      local field = follower.token .. '\n0\n' .. follower.id .. '\n' .. follower.granted_ticket
      taken[#taken + 1] = { field, follower.row, hash_of(follower) }
    end
  end
end
return { with_dependents, taken }
