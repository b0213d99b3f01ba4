-- Commit one batch: append its events, and write what they change. With no events it renews the lease.
--
-- KEYS  1 leader, 2 head, 3 log, 4 inbox, then the key of each write
-- ARGV  1 term, 2 lease in ms, 3 expected seq, 4 expected token, 5 new token, 6 inbox cursor,
--       7 the first inbox id to keep, 8 number of events, the events,
--       then each write as: command, number of arguments, the arguments
-- Returns "ok", "trimming" (as "ok", and more records must go), "damaged" (as "ok", but for the records),
-- "deposed", "moved", or "type KEY".
--
-- A script that fails keeps its earlier writes, so every check comes before the first.
local TYPES = { HSET = 'hash', HDEL = 'hash', RPUSH = 'list', SADD = 'set',
  UNRECORD = 'hash', RECORD = 'zset', KEEP = 'zset' }

if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 'deposed' end
local head = redis.call('HMGET', KEYS[2], 'seq', 'token')
if (head[1] or '0') ~= ARGV[3] or (head[2] or '') ~= ARGV[4] then return 'moved' end

local seq, count = tonumber(ARGV[3]), tonumber(ARGV[8])
if count > 0 then
  local last = redis.call('XREVRANGE', KEYS[3], '+', '-', 'COUNT', 1)[1]
  if (last and last[1] or '0-0') ~= ARGV[3] .. '-0' then return 'moved' end
end
redis.call('XLEN', KEYS[4])
local function is_no(wanted, key)
  local found = redis.call('TYPE', key)
  found = found.ok or found
  return found ~= wanted and found ~= 'none'
end
local at, has_records = 9 + count, false
for i = 5, #KEYS do
  local command = ARGV[at]
  if TYPES[command] and is_no(TYPES[command], KEYS[i]) then return 'type ' .. KEYS[i] end
  if records[command] then has_records = true end
  at = at + 2 + ARGV[at + 1]
end
for _, key in ipairs(has_records and { RECORDS, RECORD_COUNTS } or {}) do
  if is_no('hash', key) then return 'type ' .. key end
end
if at ~= #ARGV + 1 then return redis.error_reply('the writes are malformed') end

-- First, since a script whose first write takes no memory runs to its end on a full Redis.
redis.call('PEXPIRE', KEYS[1], ARGV[2])
for i = 1, count do
  redis.call('XADD', KEYS[3], string.format('%d-0', seq + i), 'event', ARGV[8 + i])
end
local result = 'ok'
at = 9 + count
for i = 5, #KEYS do
  local last = at + 1 + ARGV[at + 1]
  if records[ARGV[at]] then
    -- Their buckets are too many to check beforehand.
    local is_done, more = pcall(records[ARGV[at]], KEYS[i], at + 2, last)
    if not is_done then
      result = 'damaged'
    elseif more and result == 'ok' then
      result = 'trimming'
    end
  elseif ARGV[at] == 'AMEND' then
    pcall(amend, KEYS[i], unpack(ARGV, at + 2, last)) -- RQ's keys may hold anything
  else
    redis.call(ARGV[at], KEYS[i], unpack(ARGV, at + 2, last))
  end
  at = last + 1
end
if ARGV[5] ~= ARGV[4] then
  redis.call('HSET', KEYS[2], 'seq', string.format('%d', seq + count), 'token', ARGV[5], 'cursor', ARGV[6])
  redis.call('XTRIM', KEYS[4], 'MINID', ARGV[7])
end
return result
