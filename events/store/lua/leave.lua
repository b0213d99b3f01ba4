-- End an agent's or holder's heartbeats and tell the scheduler, in one step. Whatever it reported
-- before is ahead of this in the inbox, and whatever it reports afterwards is refused.
--
-- KEYS  1 beats, 2 inbox, 3 nothing
-- ARGV  1 its id, 2 the leave command, 3 the beat that was found silent ("" for none, "*" for any)
-- Returns 0 if it has beaten since.
if ARGV[3] ~= '*' and (redis.call('HGET', KEYS[1], ARGV[1]) or '') ~= ARGV[3] then return 0 end
redis.call('DEL', KEYS[3])
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('XADD', KEYS[2], '*', 'command', ARGV[2])
return 1
