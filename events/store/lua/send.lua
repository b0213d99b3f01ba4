-- Put commands in the inbox even when Redis is full, since they may be what frees it.
--
-- KEYS  1 inbox, 2 nothing
-- ARGV  the commands
-- Returns the last one's inbox id.
redis.call('DEL', KEYS[2])
local id
for _, command in ipairs(ARGV) do
  id = redis.call('XADD', KEYS[1], '*', 'command', command)
end
return id
