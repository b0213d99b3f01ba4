-- Save a job, list it and announce it. A client that repeats this after a lost reply does no harm.
--
-- KEYS  1 the job, 2 its list, 3 RQ's set of queues, 4 inbox
-- ARGV  1 id, 2 ticket, 3 command, 4 LPUSH or RPUSH, 5 TTL (0 for none),
--       6 "1" if unique or "echo" to be answered with the ticket, 7.. the hash, with admitq_seen last
-- Returns 0 if it must be unique and is not.
local saved = ARGV[6] == 'echo' and ARGV[2] or 1
if redis.call('HGET', KEYS[1], 'admitq_ticket') == ARGV[2] then return saved end
if ARGV[6] == '1' and redis.call('EXISTS', KEYS[1]) == 1 then return 0 end

-- Whether the sweep has passed the entry that this job lands beside. Then it need not read this one.
local function end_is_swept()
  local id = redis.call('LINDEX', KEYS[2], ARGV[4] == 'LPUSH' and '0' or '-1')
  if not id then return true end
  local f = redis.call('HMGET', string.sub(KEYS[1], 1, -#ARGV[1] - 1) .. id, 'enqueued_at', 'admitq_seen')
  return f[2] == (f[1] or '-') .. '!'
end

-- Where the leader would start this job, if it has said so. See scheduler/vacancies.py.
local function vacancy(id, command)
  if redis.call('XLEN', KEYS[4]) > 0 then return end
  local found = redis.call('HGET', VACANCIES, string.match(command, '(,"queue":.*),"name":') or '')
  if not found then return end
  local term, agent, node, row = string.match(found, '^(.-)\n(.-)\n(.-)\n(.*)$')
  -- The leader might refuse an odd id, and a known one is no new job.
  local is_new = string.find(id, '^[%w_-]+$') and redis.call('HEXISTS', RUNNING, id) == 0
    and redis.call('HEXISTS', RECORDS, id) == 0
  if is_new and redis.call('GET', LEADER) == term then return agent, node, row end
end

local id, ticket, command = ARGV[1], ARGV[2], ARGV[3]
local agent, node, row = vacancy(id, command)
if end_is_swept() then ARGV[#ARGV] = ARGV[#ARGV] .. '!' end
redis.call('SADD', KEYS[3], KEYS[2])
redis.call('HSET', KEYS[1], unpack(ARGV, 7))
if ARGV[5] ~= '0' then redis.call('EXPIRE', KEYS[1], ARGV[5]) end
redis.call(ARGV[4], KEYS[2], id)
if agent then
  local token = ticket .. '-0'
  redis.call('HSET', TAKEN, token, row)
  redis.call('RPUSH', WAKE_PREFIX .. agent, '', token .. '\n0\n' .. id .. '\n' .. ticket)
  redis.call('EXPIRE', WAKE_PREFIX .. agent, '600')
  command = string.sub(command, 1, -2) .. ',"vacancy":[' .. node .. ',"' .. token .. '"]}'
end
redis.call('XADD', KEYS[4], '*', 'command', command)
return saved
