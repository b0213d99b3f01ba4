-- Free the keys of each job whose retry will never come. In one step with the look, so that the word
-- cannot reach the inbox after a later retry's.
--
-- ARGV  2.. each job as: id, the command to send
local function is_coming(job)
  if not job.queue then return false end
  if job.status == 'scheduled' then return redis.call('ZSCORE', RQ .. ':scheduled:' .. job.queue, job.id) end
  if job.status == 'queued' then
    return redis.call('HEXISTS', RUNNING, job.id) == 1
      or redis.call('LPOS', list_key(job.queue), job.id, 'RANK', -1)
      or (job.announced and redis.call('XLEN', INBOX) > 0)
  end
  return job.status == 'started' or job.status == 'rate_limited'
end

for at = 2, #ARGV, 2 do
  if not is_coming(read_job(ARGV[at])) then redis.call('XADD', INBOX, '*', 'command', ARGV[at + 1]) end
end
