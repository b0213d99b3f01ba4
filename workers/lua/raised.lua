-- Keep a run's first exception with its job, also on a full Redis. A deleted job gets no stub.
--
-- KEYS  1 the job, 2 nothing
-- ARGV  1 the field, 2 the exception
redis.call('DEL', KEYS[2])
if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('HSETNX', KEYS[1], ARGV[1], ARGV[2]) end
