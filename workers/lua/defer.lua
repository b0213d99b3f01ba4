-- Save a job that waits by --after, and announce it. A client that repeats this after a lost reply does no harm.
--
-- KEYS  1 the job, 2 its queue's deferred jobs, 3 the queues that the upkeep attends to
-- ARGV  1 id, 2 queue, 3 the notice, 4 the wait's id, 5 a ticket, 6 the wait, 7.. the hash
if redis.call('EXISTS', KEYS[1]) == 1 then return 1 end
redis.call('SADD', KEYS[3], ARGV[2])
redis.call('HSET', KEYS[1], unpack(ARGV, 7))
redis.call('HSET', KEYS[1], 'status', 'deferred', 'admitq_after', ARGV[6])
redis.call('ZADD', KEYS[2], redis.call('TIME')[1], ARGV[1])
redis.call('HSET', WAITS, ARGV[4], ARGV[5] .. ' ' .. ARGV[6])
redis.call('XADD', INBOX, '*', 'command', ARGV[3])
return 1
