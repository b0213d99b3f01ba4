-- End the wait of some jobs, and enqueue those that are still deferred.
--
-- ARGV  2 the time as RQ writes it, 3.. each job as: id, its options and timeout when they were read,
--       its ticket, the command that enqueues it (both "" to leave that to the sweep)
-- Returns 0 if it has stopped at a job that was updated since, and else 1.
for at = 3, #ARGV, 5 do
  local id, key = ARGV[at], job_key(ARGV[at])
  local status, queue, options, timeout = unpack(redis.call('HMGET', key, 'status', 'origin', 'admitq_options', 'timeout'))
  if status and ((options or '') ~= ARGV[at + 1] or (timeout or '') ~= ARGV[at + 2]) then return 0 end
  -- A cancelled job loses the field too, so that its retry does not wait.
  if redis.call('HDEL', key, 'admitq_after') == 1 and status == 'deferred' and queue then
    local announced = ARGV[at + 4] ~= ''
    redis.call('ZREM', RQ .. ':deferred:' .. queue, id)
    redis.call('SADD', RQ .. ':queues', list_key(queue))
    redis.call('HSET', key, 'status', 'queued', 'enqueued_at', ARGV[2],
      'admitq_ticket', ARGV[at + 3], 'admitq_seen', announced and ARGV[2] or '')
    redis.call('RPUSH', list_key(queue), id)
    if announced then redis.call('XADD', INBOX, '*', 'command', ARGV[at + 4]) end
  end
end
return 1
