-- Cancel each postponed job that RQ will never enqueue. In one step with the look, so that the word
-- cannot reach the inbox after that of a later enqueue.
--
-- ARGV  2 "scheduled" or "deferred", 3.. each job as: id, queue, "1" if that is covered,
--       the command to send if it was cancelled, and that for any other end
local function is_coming(job, queue, covered)
  if not job.queue then return false end
  -- RQ enqueues what is in this registry whatever its status, as that of a run that has scheduled its own id.
  if ARGV[2] == 'scheduled' and redis.call('ZSCORE', RQ .. ':scheduled:' .. queue, job.id) then return true end
  local taken = covered or job.ticket or redis.call('HEXISTS', job.key, 'admitq_options') == 1
  if job.status == 'queued' then
    return taken and not job.announced and redis.call('LPOS', list_key(job.queue), job.id, 'RANK', -1)
  end
  if job.status == 'scheduled' or job.status == 'ready_to_enqueue' then
    local registry = job.status == 'scheduled' and ':scheduled:' or ':ready:'
    return taken and redis.call('ZSCORE', RQ .. registry .. job.queue, job.id)
  end
  -- `enqueue_many` saves a deferred job some time before it registers it.
  return job.status == 'deferred' or job.status == 'rate_limited'
end

for at = 3, #ARGV, 5 do
  local job = read_job(ARGV[at])
  if not is_coming(job, ARGV[at + 1], ARGV[at + 2] == '1') then
    redis.call('XADD', INBOX, '*', 'command', ARGV[job.status == 'canceled' and at + 3 or at + 4])
  end
end
