-- The records of ended jobs, as writes of a commit. Each takes its key and the span of its arguments in ARGV.
--
-- A stream for each outcome has the records, numbered 1-N. A hash gives each job's place in one of them.
-- The index says in which buckets of 64 records a name or a queue occurs, so a common one costs next to
-- nothing. It has a sorted set for each era of 256 buckets, which goes whole once its records have gone.
local OUTCOMES = { 'finished', 'failed', 'cancelled' }
local BUCKET, ERA = 64, 16384
local records = {}

local function number_of(entry) return tonumber(string.sub(entry, 3)) end

-- Arguments: the ids of jobs that have a new life.
function records.UNRECORD(_, first, last)
  for i, place in ipairs(redis.call('HMGET', RECORD_PLACES, unpack(ARGV, first, last))) do
    if place then
      redis.call('XDEL', RECORDS_OF .. OUTCOMES[tonumber(string.sub(place, 1, 1))], '1-' .. string.sub(place, 2))
      redis.call('HDEL', RECORD_PLACES, ARGV[first + i - 1])
    end
  end
end

-- Arguments: how many records to keep, and the most to drop now. Returns true if too many are left.
function records.KEEP(stream, first)
  local length, wanted = redis.call('XLEN', stream), tonumber(ARGV[first])
  local keep = math.max(wanted, length - ARGV[first + 1])
  local excess, newest_gone = length - keep, nil
  while excess > 0 do
    local count, ids = math.min(excess, 1000), {}
    for i, entry in ipairs(redis.call('XRANGE', stream, '-', '+', 'COUNT', count)) do
      ids[i], newest_gone = entry[2][1], entry[1]
    end
    excess = excess - count
    redis.call('HDEL', RECORD_PLACES, unpack(ids))
    redis.call('XTRIM', stream, 'MAXLEN', string.format('%d', keep + excess))
  end
  -- Every era has a key, so the first that is missing was deleted before, with all older ones.
  local era = newest_gone and math.floor((number_of(newest_gone) + 1) / ERA) - 1 or -1
  while era >= 0 and redis.call('UNLINK', string.format('%s:%d', stream, era)) == 1 do era = era - 1 end
  return keep > wanted
end

-- Arguments: those of KEEP, the outcome's number, and then each job's id, record and terms.
function records.RECORD(stream, first, last)
  local call, words, outcome = redis.call, ARGV, ARGV[first + 2]
  local places, size, indexed, number = {}, 0, {}, nil
  for at = first + 3, last, 3 do
    local id, terms = words[at], words[at + 2]
    local digits = string.sub(call('XADD', stream, '1-*', id, words[at + 1]), 3)
    places[size + 1], places[size + 2], size = id, outcome .. digits, size + 2
    number = number and number + 1 or tonumber(digits)
    local start = number - number % BUCKET
    if indexed[terms] ~= start then
      indexed[terms] = start
      local members, bucket = {}, string.format('%d', start / BUCKET)
      for term in string.gmatch(terms, '[^\n]+') do
        members[#members + 1] = '0'
        members[#members + 1] = term .. bucket
      end
      call('ZADD', string.format('%s:%d', stream, math.floor(number / ERA)), unpack(members))
    end
  end
  call('HSET', RECORD_PLACES, unpack(places))
  return records.KEEP(stream, first)
end

