-- Runs one of admitq's scripts on the simulation's clock.
--
-- ARGV  the script's own, then: the time in ms, the inbox's time in ms, "1" to say what was touched
-- Returns the script's reply, or {reply, 1 if the log was written, 1 if RQ's keys were, the lease's new end,
-- then the keys that it may have changed}.
local telling, inbox_ms, now = table.remove(ARGV), table.remove(ARGV), tonumber(table.remove(ARGV))
local told, real_call = { false, 0, 0, 0 }, redis.call

local function call(name, ...)
  local key = ...
  if name == 'TIME' then
    return { string.format('%d', math.floor(now / 1000)), string.format('%d', now % 1000 * 1000) }
  elseif IS_READ then
    return real_call(name, ...)
  elseif key == 'admitq:leader' and (name == 'SET' or name == 'PEXPIRE') then
    told[4] = now + select(-1, ...)
    real_call('SET', 'lease-end', string.format('%d', told[4]))
    if name == 'PEXPIRE' then return 1 end
    told[#told + 1] = key
    return real_call(name, key, (select(2, ...)))
  end
  for _, word in ipairs(HAS_ONE_KEY and { key } or { ... }) do told[#told + 1] = word end
  if key == 'admitq:inbox' and name == 'XADD' then
    return real_call(name, key, inbox_ms .. '-*', select(3, ...))
  elseif key == 'admitq:log' and name == 'XADD' then
    told[2] = 1
  elseif string.sub(key, 1, 3) == 'rq:' then
    told[3] = 1
  end
  return real_call(name, ...)
end

local reply = (function()
--SCRIPT
end)()
told[1] = reply or false
return telling == '1' and told or reply
