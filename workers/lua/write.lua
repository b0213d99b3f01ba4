-- Small writes that must also go through on a full Redis.
--
-- ARGV  each write as: number of words, the words
-- Returns their replies.
redis.call('DEL', NOTHING)
local replies, at = {}, 1
while at <= #ARGV do
  local size = tonumber(ARGV[at])
  replies[#replies + 1] = redis.call(unpack(ARGV, at + 1, at + size))
  at = at + 1 + size
end
return replies
