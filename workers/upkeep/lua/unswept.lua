-- Read inward from one end of a list, up to the first entry that the sweep has passed.
--
-- ARGV  2 queue, 3 "1" if covered, 4 "tail" or "head", 5 entries to skip, 6 entries to read
-- Returns the ids, outermost first, and 1 if it met a swept entry.
local key, skip, count = list_key(ARGV[2]), tonumber(ARGV[5]), tonumber(ARGV[6])
local tail = ARGV[4] == 'tail'
local ids = redis.call('LRANGE', key, tail and -(skip + count) or skip, tail and -(skip + 1) or skip + count - 1)
local found = {}
for i = 1, #ids do
  local id = ids[tail and #ids + 1 - i or i]
  if swept(id, ARGV[3] == '1') then return { found, 1 } end
  found[i] = id
end
return { found, 0 }
