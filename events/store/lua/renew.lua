-- Renew a grant's lease, or with a command end it. One that the scheduler has ended stays so.
--
-- KEYS  1 beats, 2 the lease, 3 inbox, 4 nothing
-- ARGV  1 the holder, 2 the length in ms, 3 its key's TTL in ms, 4 the withdrawal, or ""
-- Returns 0 if it had ended.
if redis.call('HEXISTS', KEYS[1], ARGV[1]) == 0 then return 0 end
redis.call('DEL', KEYS[4])
if ARGV[4] == '' then
  local time = redis.call('TIME')
  redis.call('HSET', KEYS[1], ARGV[1], string.format('%d %s', time[1] * 1000 + math.floor(time[2] / 1000), ARGV[2]))
  redis.call('PEXPIRE', KEYS[2], ARGV[3])
else
  redis.call('XADD', KEYS[3], '*', 'command', ARGV[4])
  redis.call('HDEL', KEYS[1], ARGV[1])
  redis.call('DEL', KEYS[2])
end
return 1
