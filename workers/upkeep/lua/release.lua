-- End the wait of some jobs. The deferred ones go to RQ's registry of those that are ready to be enqueued.
--
-- ARGV  2 how many jobs of the wait came before these, 3.. their ids
-- Returns their queues.
local now_s, queues, seen = tonumber(redis.call('TIME')[1]), {}, {}
for at = 3, #ARGV do
  local job = read_job(ARGV[at])
  -- A cancelled job loses the field too, so that its retry does not wait.
  if redis.call('HDEL', job.key, 'admitq_after') == 1 and job.status == 'deferred' then
    redis.call('ZREM', RQ .. ':deferred:' .. job.queue, job.id)
    -- The fraction keeps an array in the order of its indexes.
    redis.call('ZADD', RQ .. ':ready:' .. job.queue, string.format('%d.%06d', now_s, ARGV[2] + at), job.id)
    redis.call('HSET', job.key, 'status', 'ready_to_enqueue')
    if not seen[job.queue] then seen[job.queue], queues[#queues + 1] = true, job.queue end
  end
end
return queues
