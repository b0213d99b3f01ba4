-- One heartbeat of an agent or holder. Once it has been declared lost, its id never beats again.
--
-- KEYS  1 beats, 2 the pool view, 3 nothing
-- ARGV  1 its id, 2 "1" for the first beat
-- Returns the pool's node_timeout in ms (0 while no config is recorded), or -1 if it is lost.
if ARGV[2] ~= '1' and redis.call('HEXISTS', KEYS[1], ARGV[1]) == 0 then return -1 end
local time = redis.call('TIME')
redis.call('DEL', KEYS[3])
redis.call('HSET', KEYS[1], ARGV[1], string.format('%d%03d', time[1], math.floor(time[2] / 1000)))
return tonumber(redis.call('HGET', KEYS[2], 'node_timeout_ms')) or 0
