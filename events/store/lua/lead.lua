-- Take the lease if it is free, or give it up.
--
-- KEYS  1 leader, 2 nothing
-- ARGV  1 term, 2 lease in ms (0 to give it up), 3 an earlier term of the same scheduler
-- Returns 1 if the caller now leads.
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] and holder ~= ARGV[3] then return 0 end
if ARGV[2] == '0' then
  redis.call('DEL', KEYS[1])
  return 0
end
redis.call('DEL', KEYS[2])
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
