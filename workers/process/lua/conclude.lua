-- Run the writes with which RQ's own code ends a job, behind the grant's fence.
--
-- ARGV  4 field, 5 queue, 6 outcome, 7 a failure's cause, 8 what the run used as JSON (or nothing),
--       then each write as: number of words, the words
-- Returns "written", "repeated" if this run's end is recorded already, "dropped" if RQ no longer
-- wants it, or "stale".
local function each_write(visit)
  local at = 9
  while at <= #ARGV do
    local last = at + ARGV[at]
    visit(at + 1, last)
    at = last + 1
  end
end

local function leaves_it_waiting(job)
  local status
  each_write(function(first, last)
    if ARGV[first] ~= 'HSET' or ARGV[first + 1] ~= job.key then return end
    for at = first + 2, last, 2 do
      if ARGV[at] == 'status' then status = ARGV[at + 1] end
    end
  end)
  return status == 'queued' or status == 'scheduled' or status == 'rate_limited'
end

local function is_notice(first, last)
  return ARGV[first + 1] == INBOX and string.sub(ARGV[last], 1, 18) == '{"type":"postpone"'
end

local job, outcome = open_grant(ARGV[4]), ARGV[6]
if not job then return 'stale' end
if job.verdict == 'cancelled' and outcome == 'finished' then
  redis.call('ZREM', RQ .. ':canceled:' .. job.queue, job.id)
  job.verdict = nil
end
if job.ended or job.verdict == 'cancelled' then outcome = job.verdict end
forget_execution(ARGV[5], job.id, job.token)
job.retries = outcome == 'failed' and not job.verdict and leaves_it_waiting(job)
-- A job that is scheduled again has not ended, and the scheduler must know that at this run's end.
each_write(function(first, last)
  if not job.verdict and is_notice(first, last) then redis.call(unpack(ARGV, first, last)) end
end)
-- Ahead of the other writes, which may enqueue the same id again.
tell_end(job, outcome, true, ARGV[7], ARGV[8])
if job.ended then return 'repeated' end
if job.verdict and job.verdict ~= 'replaced' then return 'dropped' end

redis.call('HSET', job.key, 'admitq_done', done(job, outcome))
if not job.verdict then
  take(job)
  redis.call('HDEL', job.key, 'admitq_grant')
  redis.call('PERSIST', job.key)
end
each_write(function(first, last)
  -- An id that was enqueued again belongs to the new job, and gets only the result.
  if not (job.verdict or is_notice(first, last)) or ARGV[first + 1] == RQ .. ':results:' .. job.id then
    redis.call(unpack(ARGV, first, last))
  end
end)
return job.verdict and 'dropped' or 'written'
