-- Cancel those of some jobs that no node has been granted. A node reads a job after its grant, so none of
-- them can start. RQ's status would not tell: a node may report a start only with the end.
--
-- ARGV  2.. each job as: id, the command to send
-- Returns their ids, with those that were cancelled before.
local found = {}
for at = 2, #ARGV, 2 do
  local job = read_job(ARGV[at])
  if (job.status == 'queued' or job.status == 'canceled') and redis.call('HEXISTS', RUNNING, job.id) == 0 then
    if job.status == 'queued' then
      mark_cancelled(job)
      redis.call('XADD', INBOX, '*', 'command', ARGV[at + 1])
    end
    found[#found + 1] = job.id
  end
end
return found
