-- Goes in front of enqueue.lua, and decides whether a task's job is to be enqueued at all.
--
-- KEYS  1..4 as there, 5 the tasks' view, 6 their last due times, 7 their last jobs,
--       8 this task's jobs that may still live, 9 the idempotency key if there is one
-- ARGV  as there, and then the task's name, its row as the caller read it, the due time (or ""),
--       the seconds for which the key holds, and the command that tells of a skip (or "" if it may overlap)
-- Returns "changed" if the row is another by now, 0 if no job is due, an earlier job's id for a known key,
-- and otherwise 1.
local skip, key_s, due = table.remove(ARGV), table.remove(ARGV), tonumber(table.remove(ARGV))
local row, name = table.remove(ARGV), table.remove(ARGV)
local ENDED = { finished = true, failed = true, stopped = true }

-- RQ's status comes first, since the views lag while there is no leader.
local function lives(id)
  local status = redis.call('HGET', string.sub(KEYS[1], 1, -#ARGV[1] - 1) .. id, 'status')
  if not status or status == 'canceled' then return redis.call('HEXISTS', RUNNING, id) == 1 end
  return not ENDED[status]
end

local function a_living_job()
  while true do
    local id = redis.call('SRANDMEMBER', KEYS[8])
    if not id or lives(id) then return id end
    redis.call('SREM', KEYS[8], id)
  end
end

local earlier = KEYS[9] and redis.call('GET', KEYS[9])
if earlier then return earlier end
if redis.call('HGET', KEYS[5], name) ~= row then return 'changed' end

-- On either path the first write is one that a full Redis refuses, so that it stores all or nothing.
if due then
  local time = redis.call('TIME')
  local now = time[1] * 1000 + math.floor(time[2] / 1000)
  if due > now or due <= tonumber(redis.call('HGET', KEYS[6], name) or 0) then return 0 end
  -- Not the due time, so that all which were missed become this one.
  redis.call('HSET', KEYS[6], name, string.format('%.0f', now))
  local living = skip ~= '' and a_living_job()
  if living then
    redis.call('XADD', KEYS[4], '*', 'command', (string.gsub(skip, '"job":"%-"', '"job":"' .. living .. '"')))
    return 0
  end
end
redis.call('HSET', KEYS[7], name, ARGV[1])
if KEYS[9] then redis.call('SET', KEYS[9], ARGV[1], 'EX', key_s) end
-- Two for each that is added keep the set near the number of living jobs.
for _, id in ipairs(redis.call('SRANDMEMBER', KEYS[8], 2)) do
  if not lives(id) then redis.call('SREM', KEYS[8], id) end
end
redis.call('SADD', KEYS[8], ARGV[1])
