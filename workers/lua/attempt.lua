-- Count a job's starts. The scheduler counts anew at each retry, and this does not.
--
-- KEYS  1 the job, 2 nothing
-- ARGV  1 the hash's field, 2 the grant's token, which a gang's members share, 3 the scheduler's count
-- Returns this attempt's number.
redis.call('DEL', KEYS[2])
local token, count = string.match(redis.call('HGET', KEYS[1], ARGV[1]) or '- 0', '(%S+) (%d+)')
if token == ARGV[2] then return tonumber(count) end
count = math.max(count + 1, tonumber(ARGV[3]))
if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('HSET', KEYS[1], ARGV[1], ARGV[2] .. ' ' .. count) end
return count
