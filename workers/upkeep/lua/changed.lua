-- Which of many keys have appeared, or have vanished. One command tells that none has.
--
-- ARGV  1 the keys' prefix, 2 "1" if they all existed and "0" if none did, 3.. their names
-- Returns the names, in their order.
local keys, found = {}, {}
for at = 3, #ARGV do keys[at - 2] = ARGV[1] .. ARGV[at] end

local function changes(first, last)
  local existing = redis.call('EXISTS', unpack(keys, first, last))
  return ARGV[2] == '1' and last - first + 1 - existing or existing
end

local function search(first, last, count)
  if count == last - first + 1 then
    for at = first, last do found[#found + 1] = ARGV[at + 2] end
  elseif count > 0 then
    local middle = math.floor((first + last) / 2)
    local left = changes(first, middle)
    search(first, middle, left)
    search(middle + 1, last, count - left)
  end
end

search(1, #keys, changes(1, #keys))
return found
