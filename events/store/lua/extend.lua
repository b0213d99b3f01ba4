-- Renew the lease, if the caller still has it.
--
-- KEYS  1 leader
-- ARGV  1 term, 2 lease in ms
if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end
