-- Compare one stretch of a list with the pool, and drop the entries of jobs that no longer wait.
--
-- ARGV  2 queue, 3 "1" if covered, 4 first index, 5 entries to read
-- Returns the jobs to announce (as in sweep.lua), and the index to go on from (-1 at the end).
local GONE = 'admitq-gone'
local key, first, count = list_key(ARGV[2]), tonumber(ARGV[4]), tonumber(ARGV[5])
local settled = redis.call('XLEN', INBOX) == 0 and redis.call('LLEN', CHORES) == 0
local function known_to_pool(id)
  return not settled or redis.call('HEXISTS', WAITING, id) == 1
    or redis.call('HEXISTS', RUNNING, id) == 1
end

local ids, found, dead = redis.call('LRANGE', key, first, first + count - 1), {}, 0
for i, id in ipairs(ids) do
  if classify(ARGV[2], ARGV[3] == '1', id, found, known_to_pool) == 'dead' then
    redis.call('LSET', key, first + i - 1, GONE)
    dead = dead + 1
  end
end
if dead > 0 then redis.call('LREM', key, 2 * first < redis.call('LLEN', key) and dead or -dead, GONE) end
return { found, #ids < count and -1 or first + count - dead }
