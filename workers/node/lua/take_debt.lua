-- Take the first of some failure callbacks that no live node has taken. Repeating it is harmless.
--
-- KEYS  1 the debts, 2 beats, 3 nothing, 4.. each debt's copy of its job
-- ARGV  1 the agent, 2 how many nodes may be lost over one callback, 3.. the debts
-- Returns the debt, or nothing.
redis.call('DEL', KEYS[3])
for at = 3, #ARGV do
  local key = KEYS[at + 1]
  local job, holder = unpack(redis.call('HMGET', key, 'admitq_job', 'admitq_caller'))
  if holder == ARGV[1] then return ARGV[at] end
  if not holder or redis.call('HEXISTS', KEYS[2], holder) == 0 then
    if job and (not holder or redis.call('HINCRBY', key, 'admitq_losses', 1) < tonumber(ARGV[2])) then
      redis.call('HSET', key, 'admitq_caller', ARGV[1])
      return ARGV[at]
    end
    redis.call('DEL', key)
    redis.call('ZREM', KEYS[1], ARGV[at])
  end
end
return false
