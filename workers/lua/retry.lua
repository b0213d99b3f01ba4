-- Make ended jobs wait again, unless they have changed since they were read.
--
-- ARGV  2 the time as RQ writes it, 3 the number of fields to clear, then those fields, then each job as:
--       id, its status, enqueued_at and ticket then, the key of its output, its new ticket, the command that
--       enqueues it and the one that postpones it (all three "" for a job that is left to stock workers)
-- Returns the ids of those that have changed.
local NOW_S, FIRST = redis.call('TIME')[1], 4 + ARGV[3]

local function dependencies_key(id) return job_key(':' .. id) .. ':dependencies' end

-- As in RQ, a dependency that is gone counts as met.
local function defer(job)
  local f = redis.call('HMGET', job.key, 'dependency_ids', 'allow_dependency_failures')
  local unmet = false
  for _, id in ipairs(cjson.decode(f[1] or '[]')) do
    local status = redis.call('HGET', job_key(id), 'status')
    if status and status ~= 'finished' and not (status == 'failed' and f[2] == '1') then
      redis.call('SADD', job_key(id) .. ':dependents', job.id)
      redis.call('SADD', dependencies_key(job.id), id)
      unmet = true
    elseif status then
      redis.call('SREM', job_key(id) .. ':dependents', job.id)
    end
  end
  if unmet then redis.call('ZADD', RQ .. ':deferred:' .. job.queue, NOW_S, job.id) end
  return unmet and 'deferred'
end

-- For one that was cancelled while it waited by --after.
local function wait_again(job, ticket)
  local wait = redis.call('HGET', job.key, 'admitq_after')
  if not wait then return false end
  redis.call('HSET', WAITS, cjson.decode(wait).id, ticket .. ' ' .. wait)
  redis.call('ZADD', RQ .. ':deferred:' .. job.queue, NOW_S, job.id)
  return 'deferred'
end

-- Takes a slot of RQ's rate limit, or else a place in its line.
local function hold_back(job)
  local name, slots = unpack(redis.call('HMGET', job.key, 'rate_limit_key', 'rate_limit_concurrency'))
  if not name or not tonumber(slots) then return false end
  local key = RQ .. ':rl:' .. name
  redis.call('SADD', RQ .. ':rl-keys', name)
  redis.call('HSET', key, 'concurrency', slots)
  redis.call('ZREM', key .. ':allowed', job.id)
  local free = redis.call('ZCARD', key .. ':allowed') < tonumber(slots) and redis.call('EXISTS', key .. ':rate_limited') == 0
  redis.call('ZADD', key .. (free and ':allowed' or ':rate_limited'), NOW_S, job.id)
  return not free and 'rate_limited'
end

local function retry(job, output, ticket, enqueue, postpone)
  local cancelled = job.status == 'canceled'
  if cancelled then unlist(job.queue, job.id) end
  redis.call('ZREM', RQ .. (cancelled and ':canceled:' or ':failed:') .. job.queue, job.id)
  redis.call('SADD', RQ .. ':queues', list_key(job.queue))
  redis.call('HDEL', job.key, unpack(ARGV, 4, FIRST - 1))
  redis.call('DEL', output)
  local retries = redis.call('HGET', job.key, 'admitq_retries')
  if tonumber(retries) then redis.call('HSET', job.key, 'retries_left', retries) end
  local held = cancelled and (wait_again(job, ticket) or defer(job)) or hold_back(job)
  redis.call('HSET', job.key, 'status', held or 'queued', 'enqueued_at', ARGV[2])
  if not held then redis.call('RPUSH', list_key(job.queue), job.id) end
  if ticket ~= '' then
    -- A run that is still stopping sees by the ticket that the job is another's.
    redis.call('HSET', job.key, 'admitq_ticket', ticket, 'admitq_seen', held and '' or ARGV[2])
    redis.call('XADD', INBOX, '*', 'command', held and postpone or enqueue)
  end
  local ttl_s = tonumber(redis.call('HGET', job.key, 'ttl')) or 0
  for _, key in ipairs({ job.key, job.key .. ':dependents', dependencies_key(job.id) }) do
    if ttl_s > 0 then redis.call('EXPIRE', key, ttl_s) else redis.call('PERSIST', key) end
  end
end

local changed = {}
for at = FIRST, #ARGV, 8 do
  local job = read_job(ARGV[at])
  if job.status == ARGV[at + 1] and job.enqueued_at == ARGV[at + 2] and (job.ticket or '') == ARGV[at + 3] then
    retry(job, unpack(ARGV, at + 4, at + 7))
  else
    changed[#changed + 1] = job.id
  end
end
return changed
