-- Taking the next job of the leader's offer, in the room of one that has just ended. See scheduler/offers.py.
local offer

-- Whether a command only adds a like job to the end of the line.
local function joins(body)
  return offer.like ~= '' and string.sub(body, 1, 18) == '{"type":"enqueue",'
    and string.find(body, offer.like, 1, true) and string.find(body, ',"at_front":false,"holder":null', 1, true)
end

-- Whether all that the leader has still to read leaves the offer as it is.
local function stands()
  local unread = redis.call('XRANGE', INBOX, '(' .. offer.checked, '+', 'COUNT', 257)
  for _, entry in ipairs(unread) do
    local body = entry[2][2]
    if not (joins(body) or string.sub(body, 1, 16) == '{"type":"start",') then return false end
  end
  return #unread < 257
end

local function read_offer()
  local f = redis.call('HMGET', OFFER, 'term', 'queue', 'checked', 'like', 'failures')
  if not f[1] or redis.call('GET', LEADER) ~= f[1] then return {} end
  return { queue = f[2], checked = f[3], like = f[4], failures = f[5] == '1' }
end

-- The job, marked as started under this token. Tell the leader at once, and then call `told`.
-- `sequels` are the jobs that the end enqueues, none of which may deserve its room more.
local function next_in_line(queue, token, outcome, sequels)
  offer = offer or read_offer()
  if offer.queue ~= queue or (outcome == 'failed' and not offer.failures) then return nil end
  for _, sequel in ipairs(sequels) do
    if not joins(sequel.command) then return nil end
  end
  if not stands() then return nil end
  local id, ticket, row = string.match(redis.call('LPOP', OFFERED) or '', '^([^\n]*)\n([^\n]*)\n(.*)$')
  local job = id and as_granted(id, ticket, token, '0')
  -- A new offer may begin with jobs that the last one gave away while the leader was making it.
  if not job or job.verdict or job.status ~= 'queued' or not take(job) then return nil end
  mark_started(job)
  redis.call('HSET', TAKEN, token, '')
  job.row = row
  return job
end

local function told(inbox_id)
  offer.checked = inbox_id
  redis.call('HSET', OFFER, 'checked', inbox_id)
end
