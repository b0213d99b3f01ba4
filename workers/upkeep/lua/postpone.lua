-- Announce jobs that were found in a registry, unless they have changed since.
--
-- ARGV  2 "scheduled" or "deferred", 3 queue, 4.. each job as: id, its score then, the command to send
local registry = RQ .. ':' .. ARGV[2] .. ':' .. ARGV[3]
for at = 4, #ARGV, 3 do
  local id = ARGV[at]
  if redis.call('ZSCORE', registry, id) == ARGV[at + 1] and redis.call('HGET', job_key(id), 'status') == ARGV[2] then
    redis.call('XADD', INBOX, '*', 'command', ARGV[at + 2])
  end
end
