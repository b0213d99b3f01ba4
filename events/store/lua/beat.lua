-- One heartbeat of an agent or holder. Once it has been declared lost, its id never beats again.
--
-- KEYS  1 beats, 2 the pool view, 3 nothing
-- ARGV  1 its id, 2 "1" for the first beat, 3 the node_timeout in ms while no config is recorded
-- Returns the pool's node_timeout in ms, or -1 if it is lost.
local before = redis.call('HGET', KEYS[1], ARGV[1])
if ARGV[2] ~= '1' and not before then return -1 end
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local timeout = tonumber(redis.call('HGET', KEYS[2], 'node_timeout_ms') or ARGV[3])

-- If this reply is lost, the node goes by an earlier one, from before a config lowered the timeout.
local at, lasted = string.match(before or '0 0', '(%d+) (%d+)')
local lasts = math.max(timeout, lasted - math.max(0, now - at))
redis.call('DEL', KEYS[3])
redis.call('HSET', KEYS[1], ARGV[1], string.format('%d %d', now, lasts))
return timeout
