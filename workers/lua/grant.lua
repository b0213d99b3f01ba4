-- The prelude of a node's scripts. ARGV[2] is the agent's id and ARGV[3] the node's name.
local AGENT, NODE = ARGV[2], ARGV[3]
local GRANTS = GRANTS_PREFIX .. AGENT
local alive = redis.call('HEXISTS', BEATS, AGENT) == 1

local function has_result(job)
  local last = redis.call('XREVRANGE', RQ .. ':results:' .. job.id, '+', '-', 'COUNT', 1)[1]
  for _, word in ipairs(last and last[2] or {}) do
    if word == job.token then return true end
  end
  return false
end

-- A job, with a verdict if it must not run under this grant.
local function as_granted(id, ticket, token, rank)
  local job = read_job(id)
  job.token, job.rank, job.granted_ticket = token, rank, ticket
  if job.done_token == token or job.done_ticket == ticket then
    job.verdict = job.outcome
    job.ended = true
  elseif not job.queue then
    job.verdict = 'missing'
  elseif job.ticket ~= ticket or not job.announced then
    job.verdict = 'replaced'
    job.ended = has_result(job) -- its admitq_done is gone if the hash was deleted in between
  elseif job.status == 'canceled' then
    job.verdict = 'cancelled'
  elseif job.status ~= 'queued' and not (job.grant and job.status == 'started') and job.grant ~= token then
    job.verdict = 'missing' -- a stock worker took it
  end
  return job
end

-- The fence: nothing is written for a grant that the scheduler no longer has on this node.
-- One that was taken from an offer is not among its grants until the scheduler has heard of that.
local function open_grant(field)
  if not alive then return nil end
  local token, rank, id, ticket = string.match(field, '^([^\n]*)\n(%d+)\n([^\n]*)\n(.*)$')
  local logged = redis.call('HGET', GRANTS, field)
  local row = logged or token and redis.call('HGET', TAKEN, token)
  if not row then return nil end
  local job = as_granted(id, ticket, token, rank)
  job.row, job.unheard = row ~= '' and row, not logged
  return job
end

-- RQ's timestamp format. Lua here has no calendar, so this counts in 400-year eras from 0000-03-01.
local function timestamp()
  local time = redis.call('TIME')
  local floor = math.floor
  local seconds, days = time[1] % 86400, floor(time[1] / 86400) + 719468
  local era, day = floor(days / 146097), days % 146097
  local year = floor((day - floor(day / 1460) + floor(day / 36524) - floor(day / 146096)) / 365)
  day = day - (365 * year + floor(year / 4) - floor(year / 100))
  local month = floor((5 * day + 2) / 153)
  return string.format('%04d-%02d-%02dT%02d:%02d:%02d.%06dZ',
    era * 400 + year + (month >= 10 and 1 or 0), (month + 2) % 12 + 1, day - floor((153 * month + 2) / 5) + 1,
    floor(seconds / 3600), floor(seconds / 60) % 60, seconds % 60, tonumber(time[2]))
end

-- Take the job off RQ's list. False if someone else has.
local function take(job)
  return job.grant == job.token or job.status ~= 'queued' or unlist(job.queue, job.id)
end

local function mark_started(job)
  local now = timestamp()
  redis.call('HSET', job.key, 'status', 'started', 'started_at', now, 'last_heartbeat', now,
    'worker_name', NODE, 'admitq_grant', job.token)
  redis.call('PERSIST', job.key)
  -- No expiry: the scheduler decides when a job is lost, and `rq info` must not reap it first.
  redis.call('ZADD', RQ .. ':wip:' .. job.queue, '+inf', job.id .. ':' .. job.token)
end

local function tell(job, kind, rest)
  return redis.call('XADD', INBOX, '*', 'command', '{"type":"' .. kind .. '","job":' .. cjson.encode(job.id)
    .. ',"token":"' .. job.token .. '"' .. rest .. '}')
end

local function tell_end(job, outcome, started, cause, used, follower)
  local again = outcome == 'failed' and (job.retries or (job.ended and job.status == 'scheduled'))
  return tell(job, 'finish', ',"rank":' .. job.rank .. ',"outcome":"' .. outcome .. (started and '","started":true' or '"')
    .. (used and used ~= '' and ',"used":' .. used or '')
    .. (follower and ',"next":[' .. cjson.encode(follower.id) .. ',"' .. follower.token .. '"]' or '')
    .. (again and ',"again":true' or '')
    .. (outcome == 'failed' and cause and cause ~= '' and ',"cause":' .. cjson.encode(cause) or ''))
end

local function done(job, outcome)
  return job.token .. ' ' .. outcome .. ' ' .. job.granted_ticket
end
