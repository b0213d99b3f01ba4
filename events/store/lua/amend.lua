-- Write an update to a job's RQ keys, as a write of a commit. It is no chore, since the same commit may admit
-- the job, and its node must not read the old queue, options or timeout.
local scans_left = 200000 -- LREM is linear. Past this, an id deep in its old list is left for the crosscheck.

local function relist(rq, id, from, to)
  local old, new = rq .. ':queue:' .. from, rq .. ':queue:' .. to
  redis.call('RPUSH', new, id)
  redis.call('SADD', rq .. ':queues', new)
  for _, side in ipairs({ 1, -1 }) do
    local reach = math.max(scans_left, 500)
    local at = redis.call('LPOS', old, id, 'RANK', side, 'MAXLEN', reach)
    scans_left = scans_left - (at or reach)
    if at then return redis.call('LREM', old, side, id) end
  end
end

-- Lua's JSON would round numbers and take an empty list for a table. Of two equal keys, the last counts.
local function with_priority(options, priority)
  local open = string.gsub(string.sub(options, 1, -2), ',?"priority":%-?%d+$', '')
  return open .. (open == '{' and '' or ',') .. '"priority":' .. priority .. '}'
end

local function amend(key, rq, id, ticket, queue, priority, timeout_s, mark)
  local status, origin, enqueued_at, own_ticket, seen, options = unpack(redis.call('HMGET', key,
    'status', 'origin', 'enqueued_at', 'admitq_ticket', 'admitq_seen', 'admitq_options'))
  if not origin or (ticket ~= '' and ticket ~= own_ticket) then return end
  if priority ~= '' then redis.call('HSET', key, 'admitq_options', with_priority(options or '{}', priority)) end
  if timeout_s ~= '' then redis.call('HSET', key, 'timeout', timeout_s, 'admitq_timeout', mark) end
  enqueued_at = enqueued_at or '-'
  local announced = seen == enqueued_at or seen == enqueued_at .. '!'
  -- A job that has just been evicted is in no list yet. Its chore puts it in that of its origin.
  if queue ~= '' and queue ~= origin and announced and (status == 'queued' or status == 'started') then
    if status == 'queued' then relist(rq, id, origin, queue) end
    -- Unswept again, or it would hide from the sweep what was pushed before it.
    redis.call('HSET', key, 'origin', queue, 'admitq_seen', enqueued_at)
  end
end

