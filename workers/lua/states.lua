-- The state of each of some jobs, from the pool's keys and RQ's at one moment. Neither is enough alone: between
-- two tries the pool may have a record of a failure, and RQ drops a job's data after a while, or at once.
--
-- ARGV  1 RQ's key prefix, 2.. the ids
-- Returns a state for each as lists name it, or "gone".
local OUTCOMES = { 'finished', 'failed', 'cancelled' }
local ENDS = { finished = 'finished', failed = 'failed', stopped = 'failed', canceled = 'cancelled' }
local OPEN = { started = 'running', scheduled = 'scheduled', deferred = 'deferred' }

local function state_of(id)
  if redis.call('HEXISTS', WAITING, id) == 1 then return 'waiting' end
  if redis.call('HEXISTS', RUNNING, id) == 1 then return 'running' end
  local status = redis.call('HGET', ARGV[1] .. ':job:' .. id, 'status')
  local in_rq = status and ENDS[status]
  if status and not in_rq then return OPEN[status] or 'waiting' end
  local record = redis.call('HGET', RECORDS, id)
  local recorded = record and OUTCOMES[tonumber(string.sub(record, 1, 1))]
  -- The record is more exact, unless the job has run again outside the pool.
  if recorded and (not in_rq or (in_rq == 'finished') == (recorded == 'finished')) then return recorded end
  return in_rq or 'gone'
end

local states = {}
for at = 2, #ARGV do states[at - 1] = state_of(ARGV[at]) end
return states
