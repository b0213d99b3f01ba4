-- The prelude of chore.lua: a failure as RQ records it, written without reading the job's payload.
local WEEK_S = 7 * 86400

local function all_ended(job_id)
  local cursor = '0'
  repeat
    local page = redis.call('SSCAN', dependencies_key(job_id), cursor)
    for _, id in ipairs(page[2]) do
      local status = redis.call('HGET', job_key(id), 'status')
      if status and status ~= 'finished' and status ~= 'failed' then return false end
    end
    cursor = page[1]
  until cursor == '0'
  return true
end

-- Adds their queues to the set `ready`.
local function free_dependents(job, now_s, ready)
  local key = job.key .. ':dependents'
  for _, id in ipairs(redis.call('SMEMBERS', key)) do
    local f = redis.call('HMGET', job_key(id), 'status', 'origin', 'allow_dependency_failures')
    if f[1] == 'deferred' and f[2] and f[3] == '1' and all_ended(id) then
      redis.call('ZADD', RQ .. ':ready:' .. f[2], now_s, id)
      redis.call('ZREM', RQ .. ':deferred:' .. f[2], id)
      redis.call('HSET', job_key(id), 'status', 'ready_to_enqueue')
      redis.call('SREM', key, id)
      ready[f[2]] = true
    end
  end
end

-- The debt has its own copy of the job, which may expire or be enqueued again before a node comes.
local function owe_callback(job, name, failure, ttl_s, now_s)
  local debt = job.ticket .. '\n' .. name .. '\n' .. job.queue
  local key = CALLBACK_PREFIX .. debt
  redis.call('COPY', job.key, key, 'REPLACE')
  redis.call('HSET', key, 'admitq_job', job.id, 'admitq_cause', failure.cause, 'admitq_reason', failure.reason)
  if ttl_s < 0 then redis.call('PERSIST', key) else redis.call('EXPIRE', key, math.max(ttl_s, WEEK_S)) end
  redis.call('ZADD', CALLBACKS, now_s, debt)
end

-- `failure` has: cause, reason, exc_string (the reason as RQ stores it), ended_at, default_ttl_s.
-- Adds to the sets `ready` (queues with freed dependents) and `limits` (rate limits with a freed slot).
local function mark_failed(job, failure, ready, limits)
  local f = redis.call('HMGET', job.key, 'failure_ttl', 'failure_callback_name', 'rate_limit_key')
  local now_s, results = tonumber(redis.call('TIME')[1]), RQ .. ':results:' .. job.id
  local ttl_s = math.floor(math.min(tonumber(f[1]) or failure.default_ttl_s, 1e12))
  redis.call('ZADD', RQ .. ':failed:' .. job.queue, ttl_s < 0 and ttl_s or now_s + ttl_s, job.id)
  redis.call('XADD', results, 'MAXLEN', 10, '*', 'type', 2, 'worker_name', '', 'exc_string', failure.exc_string)
  if job.status == 'queued' then unlist(job.queue, job.id) end
  redis.call('HSET', job.key, 'status', 'failed', 'ended_at', failure.ended_at)
  if f[2] and f[2] ~= '' then owe_callback(job, f[2], failure, ttl_s, now_s) end
  free_dependents(job, now_s, ready)
  if f[3] and redis.call('ZREM', RQ .. ':rl:' .. f[3] .. ':allowed', job.id) == 1 then limits[f[3]] = true end
  if ttl_s < 0 then return redis.call('PERSIST', results) end
  for _, key in ipairs({ job.key, job.key .. ':dependents', dependencies_key(job.id), results }) do
    redis.call('EXPIRE', key, ttl_s)
  end
end
