-- What RQ's keys say of some jobs.
--
-- ARGV  each job as: id, queue
-- Returns for each: status, entries on its list, entries in the started registry, the other
-- registries that name it, and the ticket in each of its results ("" for one that has none).
local listed, started, found = {}, {}, {}
for at = 1, #ARGV, 2 do
  local id, queue = ARGV[at], ARGV[at + 1]
  if not listed[queue] then
    listed[queue] = {}
    for _, entry in ipairs(redis.call('LRANGE', 'rq:queue:' .. queue, 0, -1)) do
      listed[queue][entry] = (listed[queue][entry] or 0) + 1
    end
    for _, entry in ipairs(redis.call('ZRANGE', 'rq:wip:' .. queue, 0, -1)) do
      local job = string.match(entry, '^[^:]*')
      started[job] = (started[job] or 0) + 1
    end
  end
  local registries, tickets = {}, {}
  for _, name in ipairs({ 'finished', 'failed', 'canceled' }) do
    if redis.call('ZSCORE', 'rq:' .. name .. ':' .. queue, id) then registries[#registries + 1] = name end
  end
  for i, entry in ipairs(redis.call('XRANGE', 'rq:results:' .. id, '-', '+')) do
    local fields = entry[2]
    tickets[i] = fields[#fields - 1] == 'return_value' and fields[#fields] or ''
  end
  found[#found + 1] = { redis.call('HGET', 'rq:job:' .. id, 'status') or '', listed[queue][id] or 0,
    started[id] or 0, registries, tickets }
end
return found
