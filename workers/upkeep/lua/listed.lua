-- The prelude of the scripts that read RQ's lists.

-- In a queue that `adopt` does not cover, only jobs that admitq's own Queue made are taken.
local function swept(id, covered)
  local f = redis.call('HMGET', job_key(id), 'enqueued_at', 'admitq_seen')
  local at = f[1] or '-'
  return f[2] == at .. '!' or (not covered and f[2] == at .. '?')
end

-- What a list entry is: "dead", "foreign", "known" or "new". New ones are added to `found`.
-- The audit passes `known_to_pool`, and marks nothing: a mark in mid-list would stop the sweep short.
local function classify(queue, covered, id, found, known_to_pool)
  local sweeping = not known_to_pool
  local job = read_job(id)
  local f = redis.call('HMGET', job.key, 'admitq_options', 'timeout', 'admitq_actor', 'admitq_timeout')
  local waits = job.queue == queue and (not job.status or job.status == 'queued' or job.status == 'created')
  if not covered and not f[1] and not job.ticket and job.queue then
    if sweeping then redis.call('HSET', job.key, 'admitq_seen', job.enqueued_at .. '?') end
    return 'foreign'
  end
  if not waits then return 'dead' end
  if job.announced and job.done_ticket and job.done_ticket == job.ticket then
    -- A client repeated its transaction after the job had run.
    redis.call('HSET', job.key, 'status', job.outcome == 'cancelled' and 'canceled' or job.outcome)
    return 'dead'
  end
  if job.announced and (sweeping or known_to_pool(id)) then
    if sweeping and job.seen == job.enqueued_at then
      redis.call('HSET', job.key, 'admitq_seen', job.seen .. '!')
    end
    return 'known'
  end
  local named = redis.call('HMGET', job.key, 'admitq_name', 'description', 'admitq_command')
  found[#found + 1] = { id, job.enqueued_at, job.ticket or '', f[1] or '', f[2] or '', f[3] or '',
    f[4] or '', named[1] or '', string.sub(named[2] or '', 1, 1000), named[3] or '' }
  return 'new'
end
