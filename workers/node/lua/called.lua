-- Strike out a failure callback that has been called, or leave it to other nodes. Repeating it is harmless.
--
-- KEYS  1 the debts, 2 the debt's copy of its job
-- ARGV  2 the agent, 3 the debt, 4 "1" if it was called
local id, holder = unpack(redis.call('HMGET', KEYS[2], 'admitq_job', 'admitq_caller'))
if ARGV[4] == '1' then
  -- A callback that saves the `meta` of a job that has expired leaves a stub with no end.
  if id and redis.call('HEXISTS', job_key(id), 'data') == 0 then redis.call('DEL', job_key(id)) end
  redis.call('DEL', KEYS[2])
  redis.call('ZREM', KEYS[1], ARGV[3])
elseif holder == ARGV[2] then
  redis.call('HDEL', KEYS[2], 'admitq_caller')
end
