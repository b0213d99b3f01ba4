-- Announce jobs that the sweep or the audit has found, unless they have changed since.
--
-- ARGV  2.. each job as: id, enqueued_at, its ticket then, its new ticket, "inbox" or "chore", the JSON
for at = 2, #ARGV, 6 do
  local job = read_job(ARGV[at])
  local waits = job.queue and (not job.status or job.status == 'queued' or job.status == 'created')
  if waits and job.enqueued_at == ARGV[at + 1] and (job.ticket or '') == ARGV[at + 2] then
    redis.call('HSET', job.key, 'status', 'queued', 'admitq_ticket', ARGV[at + 3],
      'admitq_seen', job.enqueued_at .. '!')
    if ARGV[at + 4] == 'inbox' then
      redis.call('XADD', INBOX, '*', 'command', ARGV[at + 5])
    else
      redis.call('RPUSH', CHORES, ARGV[at + 5])
    end
  end
end
