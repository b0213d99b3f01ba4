-- Add to a program's output and drop the oldest, also on a full Redis. An entry's id is the number
-- of bytes printed up to its end, so the bound is in bytes, and a reader can tell what it has missed.
--
-- KEYS  1 the stream, 2 nothing
-- ARGV  1 bytes to keep, 2 entries to keep, 3 TTL in seconds, 4 bytes dropped before these, 5 the bytes
redis.call('DEL', KEYS[2])
local last = redis.call('XREVRANGE', KEYS[1], '+', '-', 'COUNT', 1)[1]
local size = (last and tonumber(string.match(last[1], '%d+')) or 0) + ARGV[4] + #ARGV[5]
redis.call('XADD', KEYS[1], 'MAXLEN', ARGV[2], string.format('%d-0', size), 'data', ARGV[5])
redis.call('XTRIM', KEYS[1], 'MINID', string.format('%d', math.max(0, size - ARGV[1])))
redis.call('EXPIRE', KEYS[1], ARGV[3])
