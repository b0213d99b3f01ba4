-- Bring a job's RQ keys in line with the log. Repeating it is harmless.
--
-- ARGV  2 requeue, cancel or fail, 3 id, 4 ticket, 5 the token of its last grant ("" for none),
--       6 that grant's queue
-- Returns 1 if the job is still the one meant and is open, which for "fail" the caller acts on.
local kind, job, token = ARGV[2], read_job(ARGV[3]), ARGV[5]
if token ~= '' then forget_execution(ARGV[6], job.id, token) end
if not job.queue then return 0 end
if job.ticket ~= ARGV[4] or not job.announced then return 0 end
local lost = job.status == 'started' and job.grant
if kind == 'requeue' then
  if lost == token then put_back(job) end
  return 0
end
if job.status ~= 'queued' and not lost then return 0 end
if kind == 'cancel' then mark_cancelled(job) end
if kind == 'fail' and job.status == 'queued' then unlist(job.queue, job.id) end
return 1
