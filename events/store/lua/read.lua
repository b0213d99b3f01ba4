-- Several reads of one moment.
--
-- KEYS  the key of each read
-- ARGV  each read as: command, number of further arguments, those arguments
-- Returns their replies.
local replies, at = {}, 1
for i, key in ipairs(KEYS) do
  local size = tonumber(ARGV[at + 1])
  replies[i] = redis.call(ARGV[at], key, unpack(ARGV, at + 2, at + 1 + size))
  at = at + 2 + size
end
return replies
