-- Add an entry to a bounded stream, also on a full Redis.
--
-- KEYS  1 the stream, 2 nothing
-- ARGV  1 entries to keep, 2 TTL in seconds, 3.. the fields
redis.call('DEL', KEYS[2])
redis.call('XADD', KEYS[1], 'MAXLEN', ARGV[1], '*', unpack(ARGV, 3))
redis.call('EXPIRE', KEYS[1], ARGV[2])
