-- Begin a grant's lease: from here on its holder has a heartbeat of its own.
--
-- KEYS  1 beats, 2 the lease, 3 inbox, 4 nothing
-- ARGV  1 the holder, 2 its lender, 3 the length in ms, 4 the lease as JSON, 5 its key's TTL in ms,
--       6 the start command
-- Returns 0 if the lender has been declared lost, and the grant with it.
if redis.call('HEXISTS', KEYS[1], ARGV[2]) == 0 then return 0 end
local time = redis.call('TIME')
redis.call('DEL', KEYS[4])
redis.call('HSET', KEYS[1], ARGV[1], string.format('%d %s', time[1] * 1000 + math.floor(time[2] / 1000), ARGV[3]))
redis.call('SET', KEYS[2], ARGV[4], 'PX', ARGV[5])
redis.call('XADD', KEYS[3], '*', 'command', ARGV[6])
return 1
