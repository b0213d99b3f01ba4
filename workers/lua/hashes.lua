-- Reading jobs' hashes for a node. ARGV[4] is the most bytes of one, and ARGV[5] of all together.
local UNREAD = { 'admitq_unread', '' }
local most, left = tonumber(ARGV[4]), tonumber(ARGV[5])

local function hash_of(job)
  local room = math.min(most, left)
  if redis.call('HSTRLEN', job.key, 'data') > room then return UNREAD end
  local hash, size = redis.call('HGETALL', job.key), 0
  for i = 2, #hash, 2 do size = size + #hash[i] end
  if size > room then return UNREAD end
  left = left - size
  return hash
end
