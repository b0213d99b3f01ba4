-- Run the writes with which RQ's own code ends a job, behind the grant's fence.
--
-- ARGV  4 field, 5 queue, 6 outcome, then each write as: number of words, the words
-- Returns "written", "repeated" if this run's end is recorded already, "dropped" if RQ no longer
-- wants it, or "stale".
local job, outcome = open_grant(ARGV[4]), ARGV[6]
if not job then return 'stale' end
if job.verdict == 'cancelled' and outcome == 'finished' then
  redis.call('ZREM', RQ .. ':canceled:' .. job.queue, job.id)
  job.verdict = nil
end
if job.ended or job.verdict == 'cancelled' then outcome = job.verdict end
forget_execution(ARGV[5], job.id, job.token)
-- Ahead of the writes, which may enqueue the same id again.
tell_end(job, outcome, true)
if job.ended then return 'repeated' end
if job.verdict and job.verdict ~= 'replaced' then return 'dropped' end

redis.call('HSET', job.key, 'admitq_done', done(job, outcome))
if not job.verdict then
  take(job)
  redis.call('HDEL', job.key, 'admitq_grant')
  redis.call('PERSIST', job.key)
end
local at = 7
while at <= #ARGV do
  local size = tonumber(ARGV[at])
  -- An id that was enqueued again belongs to the new job, and gets only the result.
  if not job.verdict or ARGV[at + 2] == RQ .. ':results:' .. job.id then
    redis.call(unpack(ARGV, at + 1, at + size))
  end
  at = at + 1 + size
end
return job.verdict and 'dropped' or 'written'
