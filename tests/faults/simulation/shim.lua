-- Runs one of admitq's scripts on the simulation's clock.
--
-- ARGV  the script's own, then: the time in ms, the inbox's time in ms, "1" to say what was touched
-- Returns the script's reply, or {reply, 1 if the log was written, 1 if RQ's keys were}.
local telling, inbox_ms, now = table.remove(ARGV), table.remove(ARGV), tonumber(table.remove(ARGV))
local READS = { HGET = 1, HMGET = 1, HGETALL = 1, EXISTS = 1, LINDEX = 1, LRANGE = 1, LLEN = 1, LPOS = 1 }
local log_written, rq_written = 0, 0

local function call(name, ...)
  local key = ...
  if name == 'TIME' then
    return { string.format('%d', math.floor(now / 1000)), string.format('%d', now % 1000 * 1000) }
  elseif key == 'admitq:inbox' and name == 'XADD' then
    return redis.call(name, key, inbox_ms .. '-*', select(3, ...))
  elseif key == 'admitq:leader' and (name == 'SET' or name == 'PEXPIRE') then
    redis.call('SET', 'lease-end', string.format('%d', now + select(-1, ...)))
    return name == 'SET' and redis.call(name, key, (select(2, ...))) or 1
  elseif key == 'admitq:log' and name == 'XADD' then
    log_written = 1
  elseif not READS[name] and string.sub(key, 1, 3) == 'rq:' then
    rq_written = 1
  end
  return redis.call(name, ...)
end

local reply = (function()
--SCRIPT
end)()
return telling == '1' and { reply or false, log_written, rq_written } or reply
