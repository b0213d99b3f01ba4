-- Keep the upkeep off a bundle for a while.
--
-- KEYS  1 the bundles
-- ARGV  1 the bundle, 2 for how many milliseconds, 3 NX or XX, as for ZADD
-- Returns 0 if it is not listed.
local now = redis.call('TIME')
redis.call('ZADD', KEYS[1], ARGV[3], string.format('%.0f', now[1] * 1e6 + now[2] + ARGV[2] * 1000), ARGV[1])
return redis.call('ZSCORE', KEYS[1], ARGV[1]) and 1 or 0
