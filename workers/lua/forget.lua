-- Delete what RQ keeps of some finished or cancelled jobs. A failed one stays, for `why` to explain, and
-- loses only its pickled exception. One that has been enqueued again is left alone.
--
-- ARGV  2 the field of an exception, before its token, 3.. the ids
for at = 3, #ARGV do
  local job = read_job(ARGV[at])
  if job.status == 'finished' or job.status == 'canceled' then
    redis.call('ZREM', RQ .. ':' .. job.status .. ':' .. job.queue, job.id)
    redis.call('UNLINK', job.key, RQ .. ':results:' .. job.id)
  elseif job.done_token then
    redis.call('HDEL', job.key, ARGV[2] .. job.done_token)
  end
end
