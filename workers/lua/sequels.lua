-- What follows an end: a retry, or the job's dependents. Each is first planned, with no write, and the plan
-- is nil if anything is unusual. The commands are spelt as workers/job.py spells them.
local NO_OPTIONS = '{"resources":null,"priority":null,"members":1,"labels":null,"session":null,'
  .. '"preemptible":true,"max_wait_ms":null}'
local reads_left = 1000 -- so that one call never holds Redis for long

local function quoted(text) return text and (string.gsub(cjson.encode(text), '\\/', '/')) or 'null' end
local function is_word(text) return text and #text <= 200 and not string.find(text, '[^ -~]') end
local function given(value) return value ~= '' and value end

local function name_of(stored, description)
  if given(stored) then return stored end
  local name = string.match(description or '', '^([%a_][%w_]*%.[%w_.]*[%w_])%(')
  return name and not string.find(name, '%.[%d.]') and name
end

-- As events/time_limits.py has it.
local function source_of(timeout_s, mark)
  if timeout_s < 0 then return 'default' end
  local is_usual = timeout_s == 180
  local marked = mark == string.format(is_usual and 'named %.3f' or 'default %.3f', timeout_s)
  return marked == is_usual and 'named' or 'default'
end

-- A job as it is to be enqueued. Its ticket comes from the token of the run that has ended.
local function sequel(id, ticket)
  local key = job_key(id)
  local status, queue, options, timeout, mark, actor, name, description, ttl, at_front, front_on_retry, ended_at,
    allows_failures, limit, after, program = unpack(redis.call('HMGET', key, 'status', 'origin', 'admitq_options',
    'timeout', 'admitq_timeout', 'admitq_actor', 'admitq_name', 'description', 'ttl', 'enqueue_at_front',
    'enqueue_at_front_on_retry', 'ended_at', 'allow_dependency_failures', 'rate_limit_key', 'admitq_after',
    'admitq_command'))
  name, actor = name_of(name, description), given(actor)
  if given(limit) or after or program or not (given(queue) and options and timeout and is_word(name)) then return end
  if actor and not is_word(actor) or given(ttl) and not string.find(ttl, '^[1-9]%d*$') or #(ttl or '') > 9 then return end
  if #timeout > 9 or not (timeout == '-1' or string.find(timeout, '^[1-9]%d*$')) then return end
  if options == '{}' then
    options = NO_OPTIONS
  elseif #options > 8192 or string.sub(options, 1, 2) ~= '{"' or not pcall(cjson.decode, options) then
    return
  end
  return {
    id = id, key = key, status = status, queue = queue, ticket = ticket, name = name, ttl = given(ttl),
    timeout = timeout, mark = mark, allows_failures = allows_failures == '1',
    at_front = at_front == '1' or (front_on_retry == '1' and given(ended_at)),
    request = '"id":"' .. ticket .. '","actor":' .. quoted(actor) .. ',"reply":false,"job":' .. quoted(id)
      .. ',"queue":' .. quoted(queue) .. ',"options":' .. options,
  }
end

local function enqueue_command(job)
  return '{"type":"enqueue",' .. job.request .. ',"time_limit_ms":' .. (job.timeout == '-1' and 'null' or job.timeout .. '000')
    .. ',"at_front":' .. (job.at_front and 'true' or 'false') .. ',"holder":null,"limit_source":"'
    .. source_of(tonumber(job.timeout), job.mark) .. '","name":' .. quoted(job.name) .. ',"retried_by":null}'
end

local function plan_retry(job, terms)
  local again = sequel(job.id, job.token .. '.0')
  if not again or again.queue ~= job.queue then return end
  if terms.due_s then
    return { retry = again, notice = '{"type":"postpone",' .. again.request .. ',"name":' .. quoted(again.name)
      .. string.format(',"due_at":%d000,"awaits":[],"retried_by":null}', terms.due_s) }
  end
  again.at_front = terms.at_front
  again.command = enqueue_command(again)
  return { again, retry = again }
end

local function members(key)
  local count = redis.call('SCARD', key)
  if count > reads_left then return end
  reads_left = reads_left - count
  return redis.call('SMEMBERS', key)
end

local function is_free(child, parents, parent, outcome)
  for _, id in ipairs(parents) do
    local status = id == parent.id and outcome or redis.call('HGET', job_key(id), 'status')
    if status and status ~= 'finished' and not (status == 'failed' and child.allows_failures) then return false end
  end
  return outcome == 'finished' or child.allows_failures
end

local function plan_dependents(job, outcome)
  local ids, plan = members(job.key .. ':dependents'), {}
  if not ids then return end
  for number, id in ipairs(ids) do
    local child = sequel(id, job.token .. '.' .. number)
    local parents = child and child.status == 'deferred' and members(dependencies_key(id))
    -- In one step with its parent's end, it would be warm, and pass those of its session that wait.
    if not parents or string.find(child.request, '"session":"', 1, true) then return end
    if is_free(child, parents, job, outcome) then
      child.command = enqueue_command(child)
      plan[#plan + 1] = child
    end
  end
  return plan
end

local function limit_life(job)
  for _, key in ipairs(job.ttl and { job.key, job.key .. ':dependents', dependencies_key(job.id) } or {}) do
    redis.call('EXPIRE', key, job.ttl)
  end
end

-- After the leader has been told of the end, since a retry has the same id.
local function enqueue(job)
  local now = timestamp()
  redis.call('HSET', job.key, 'status', 'queued', 'enqueued_at', now, 'admitq_ticket', job.ticket, 'admitq_seen', now)
  limit_life(job)
  redis.call(job.at_front and 'LPUSH' or 'RPUSH', list_key(job.queue), job.id)
  return redis.call('XADD', INBOX, '*', 'command', job.command)
end

-- Before the leader is told of the end, so that it keeps no record of it.
local function schedule(job, due_s, notice)
  redis.call('XADD', INBOX, '*', 'command', notice)
  redis.call('SADD', RQ_QUEUES, job.queue)
  redis.call('SADD', RQ .. ':queues', list_key(job.queue))
  redis.call('HSET', job.key, 'status', 'scheduled')
  limit_life(job)
  redis.call('ZADD', RQ .. ':scheduled:' .. job.queue, string.format('%d', due_s), job.id)
end
