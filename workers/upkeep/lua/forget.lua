-- Forget a wait, unless a job has joined it since it was read.
--
-- KEYS  1 the successes that it has seen
-- ARGV  1 its id, 2 its entry then
if redis.call('HGET', WAITS, ARGV[1]) ~= ARGV[2] then return 0 end
redis.call('DEL', KEYS[1])
return redis.call('HDEL', WAITS, ARGV[1])
