-- What a job's hash says of its time limit. A key of another type must not end the leader's term.
--
-- KEYS  1 the hash
-- ARGV  1 the field of the mark, 2 the field that only a program has
-- Returns the mark, and 1 for a program.
if redis.call('TYPE', KEYS[1]).ok ~= 'hash' then return { '', 0 } end
return { redis.call('HGET', KEYS[1], ARGV[1]) or '', redis.call('HEXISTS', KEYS[1], ARGV[2]) }
