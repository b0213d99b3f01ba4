-- Cancel those of some jobs that RQ keeps back, and tell the scheduler.
--
-- ARGV  2.. each job as: id, the command that makes it known (or ""), the one that cancels it
-- Returns their ids.
local found = {}
for at = 2, #ARGV, 3 do
  local job, held = read_job(ARGV[at]), 0
  for _, registry in ipairs(job.queue and job.status ~= 'queued' and { ':scheduled:', ':deferred:', ':ready:' } or {}) do
    held = held + redis.call('ZREM', RQ .. registry .. job.queue, job.id)
  end
  if held > 0 or (job.queue and (job.status == 'scheduled' or job.status == 'deferred')) then
    -- A job that repeats is also among the finished.
    redis.call('ZREM', RQ .. ':finished:' .. job.queue, job.id)
    mark_cancelled(job)
    if ARGV[at + 1] ~= '' then redis.call('XADD', INBOX, '*', 'command', ARGV[at + 1]) end
    redis.call('XADD', INBOX, '*', 'command', ARGV[at + 2])
    found[#found + 1] = job.id
  end
end
return found
