-- The records of ended jobs, as writes of a commit. Each takes its key and the span of its arguments in ARGV.
--
-- One hash has all records by id, each behind its outcome's number, the first seq of its write, and a space.
-- Their order is in buckets: numbered lists of about 64 ids, so that a write takes a few commands however many
-- records it has, and one record is quick to take out. A sorted set has an outcome's buckets by their first seq.
-- The index says in which buckets a name or a queue occurs, so a common one costs next to nothing. It has a
-- sorted set for each era of 256 buckets, which goes with the last of them.
local OUTCOMES = { 'finished', 'failed', 'cancelled' }
local BUCKET, ERA = 64, 256
local records = {}

local function index_of(buckets, bucket) return string.format('%s:index:%d', buckets, math.floor(bucket / ERA)) end

local function forget_if_empty(buckets, bucket)
  if redis.call('EXISTS', buckets .. ':' .. bucket) == 1 then return end
  local rank, index = redis.call('ZRANK', buckets, bucket), index_of(buckets, bucket)
  redis.call('ZREM', buckets, bucket)
  for _, neighbour in ipairs(redis.call('ZRANGE', buckets, math.max(rank - 1, 0), rank)) do
    if index_of(buckets, neighbour) == index then return end
  end
  redis.call('UNLINK', index)
end

-- Arguments: the ids of jobs that have a new life.
function records.UNRECORD(_, first, last)
  for i, record in ipairs(redis.call('HMGET', RECORDS, unpack(ARGV, first, last))) do
    local id = ARGV[first + i - 1]
    if record and redis.call('HDEL', RECORDS, id) == 1 then
      local outcome, seq = string.match(record, '^([123])(%d+) ')
      local buckets = outcome and RECORDS_OF .. OUTCOMES[tonumber(outcome)]
      local bucket = buckets and redis.call('ZREVRANGEBYSCORE', buckets, seq, '-inf', 'LIMIT', 0, 1)[1]
      if bucket and redis.call('LREM', buckets .. ':' .. bucket, 1, id) == 1 then
        redis.call('HINCRBY', RECORD_COUNTS, buckets, -1)
        forget_if_empty(buckets, bucket)
      end
    end
  end
end

-- Arguments: how many records to keep, and the most to drop now. Returns true if too many are left.
function records.KEEP(buckets, first, _, added)
  local before = tonumber(redis.call('HGET', RECORD_COUNTS, buckets) or 0)
  local count, wanted = before + (added or 0), tonumber(ARGV[first])
  local keep = math.max(wanted, count - ARGV[first + 1])
  while count > keep do
    local oldest = redis.call('ZRANGE', buckets, 0, 0)[1]
    if oldest then
      local ids = redis.call('LPOP', buckets .. ':' .. oldest, string.format('%d', count - keep))
      if ids then count = count - #ids; redis.call('HDEL', RECORDS, unpack(ids)) end
      forget_if_empty(buckets, oldest)
    else
      count = 0 -- someone has deleted the buckets
    end
  end
  if count ~= before then redis.call('HSET', RECORD_COUNTS, buckets, string.format('%d', count)) end
  return count > wanted
end

-- Arguments: those of KEEP, the first record's seq, the terms of all, and then each job's id and record.
function records.RECORD(buckets, first, last)
  local words, ids, added = ARGV, {}, 0
  for at = first + 4, last, 2 do
    added = added + 1
    ids[added] = words[at]
  end
  local earlier = redis.call('HINCRBY', RECORD_COUNTS, buckets .. ':ever', string.format('%d', added)) - added
  local bucket, members = string.format('%d', math.floor(earlier / BUCKET)), {}
  redis.call('ZADD', buckets, 'NX', words[first + 2], bucket)
  redis.call('HSET', RECORDS, unpack(words, first + 4, last))
  redis.call('RPUSH', buckets .. ':' .. bucket, unpack(ids))
  for term in string.gmatch(words[first + 3], '[^\n]+') do
    members[#members + 1] = '0'
    members[#members + 1] = term .. bucket
  end
  redis.call('ZADD', index_of(buckets, bucket), unpack(members))
  return records.KEEP(buckets, first, last, added)
end
