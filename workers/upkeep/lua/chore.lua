-- Bring some jobs' RQ keys in line with the log. Repeating it is harmless.
--
-- ARGV  2 the time as RQ writes it, 3 the default failure_ttl, 4.. each chore as: its entry in the list of
--       chores ("" to leave the list alone), requeue or cancel or fail, id, ticket, the token of its last
--       grant ("" for none), that grant's queue, and a failure's cause, reason and exc_string
-- Returns the queues with freed dependents, the rate limits with freed slots, and the errors met.
local ready, limits, errors = {}, {}, {}

-- A fault in the leader can keep a take out of the log. If the job then ends otherwise, that run does not count.
local function unend(job)
  local results = RQ .. ':results:' .. job.id
  local last = redis.call('XREVRANGE', results, '+', '-', 'COUNT', 1)[1]
  if last then redis.call('XDEL', results, last[1]) end
  redis.call('ZREM', RQ .. ':' .. job.status .. ':' .. job.queue, job.id)
  redis.call('HDEL', job.key, 'admitq_done')
  redis.call('PERSIST', job.key)
end

local function settle(entry, kind, id, ticket, token, queue, cause, reason, exc_string)
  if kind == '' then return end
  if token ~= '' then forget_execution(queue, id, token) end
  local job = read_job(id)
  if not job.queue or job.ticket ~= ticket or not job.announced then return end
  local lost = job.status == 'started' and job.grant
  -- Only the log's own chore is sure that the scheduler has not taken that end.
  local ended = entry ~= '' and job.done_ticket == ticket and job.done_token ~= token
    and job.outcome == job.status and (job.status == 'finished' or job.status == 'failed')
  if kind == 'requeue' then
    if lost == token then put_back(job) end
  elseif job.status == 'queued' or lost or ended then
    if ended then unend(job) end
    if kind == 'cancel' then return mark_cancelled(job) end
    mark_failed(job, { cause = cause, reason = reason, exc_string = exc_string, ended_at = ARGV[2],
      default_ttl_s = tonumber(ARGV[3]) }, ready, limits)
  end
end

for at = 4, #ARGV, 9 do
  local done, fault = pcall(settle, unpack(ARGV, at, at + 8))
  if not done then errors[#errors + 1] = type(fault) == 'table' and fault.err or tostring(fault) end
  -- One that Redis refuses goes to the back, where it holds up no other.
  if ARGV[at] ~= '' and redis.call('LREM', CHORES, 1, ARGV[at]) == 1 and not done then
    redis.call('RPUSH', CHORES, ARGV[at])
  end
end

local function members(set)
  local names = {}
  for name in pairs(set) do names[#names + 1] = name end
  return names
end
return { members(ready), members(limits), errors }
