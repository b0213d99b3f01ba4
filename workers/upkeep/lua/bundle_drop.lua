-- Remove a bundle, unless someone has held it since its jobs were read.
--
-- KEYS  1 the bundles, 2 its pieces, 3 its jobs
-- ARGV  1 the bundle, 2 its score before they were read
if tonumber(redis.call('ZSCORE', KEYS[1], ARGV[1])) == tonumber(ARGV[2]) then
  redis.call('UNLINK', KEYS[2], KEYS[3])
  redis.call('ZREM', KEYS[1], ARGV[1])
end
