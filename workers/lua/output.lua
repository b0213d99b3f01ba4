-- Add to a program's output and drop the oldest, also on a full Redis. An entry's id is the number
-- of bytes printed up to its end, so the bound is in bytes, and a reader can tell what it has missed.
--
-- KEYS  1 the stream, 2 nothing; for `run`, 3 its reader's place, 4 this writer's place
-- ARGV  1 bytes to keep, 2 entries to keep, 3 TTL in seconds, 4 bytes dropped before these, 5 the bytes;
--       for `run`, 6 this writer's place after them (0 for none), 7 a field to mark the entry with
-- Returns how many bytes the reader has still to read. Up to SLACK times the bound, none of that is dropped.
local WRITER_S, SLACK = 600, 16
redis.call('DEL', KEYS[2])
local last = redis.call('XREVRANGE', KEYS[1], '+', '-', 'COUNT', 1)[1]
local size = last and tonumber(string.match(last[1], '%d+')) or 0
local read = KEYS[3] and tonumber(redis.call('GET', KEYS[3]))
local data, dropped, place = ARGV[5], tonumber(ARGV[4]), tonumber(ARGV[6]) or 0

if place > 0 then  -- after a lost reply, the same bytes come again
  local fresh = math.max(0, place - (tonumber(redis.call('GET', KEYS[4])) or 0))
  if fresh < #data then data = string.sub(data, #data - fresh + 1) end
  dropped = math.min(dropped, fresh - #data)
  redis.call('SET', KEYS[4], ARGV[6], 'EX', WRITER_S)
end

if data ~= '' then
  size = size + dropped + #data
  local mark = ARGV[7] and { ARGV[7], '' } or {}
  redis.call('XADD', KEYS[1], string.format('%d-0', size), 'data', data, unpack(mark))
  if not read then redis.call('XTRIM', KEYS[1], 'MAXLEN', ARGV[2]) end
  local first = math.max(0, size - SLACK * ARGV[1], math.min(size - ARGV[1], read or size))
  redis.call('XTRIM', KEYS[1], 'MINID', string.format('%d', first))
  redis.call('EXPIRE', KEYS[1], ARGV[3])
end
return size - (read or size)
