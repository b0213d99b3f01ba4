-- The writes that bound the history. All of them work on a full Redis, since they are what frees it.
--
-- KEYS  1 nothing, 2 log, 3 snapshots, 4 archive, then the step's own
-- ARGV  1 the step, then its own:
--   stage    KEYS 5 a staging list. ARGV 2 a chunk, 3 seconds until an unfinished list is dropped
--   publish  KEYS 5 the staging list, 6 the snapshot. ARGV 2 seq, 3 number of chunks, 4 header
--   bind     ARGV 2 a new archive id, used only if there is none
--   confirm  ARGV 2 archive id, 3 the last archived seq as the caller read it, 4 the new one, 5 its chain
--   trim     KEYS 5 onward the index buckets to drop. ARGV 2 archive id or "", 3 the seq of the
--            snapshot that covers what goes, 4 the first seq to keep
-- Returns 1, or 0 if what the step relies on has changed.
local step = ARGV[1]
redis.call('DEL', KEYS[1])
local archive = redis.call('HMGET', KEYS[4], 'id', 'seq')

if step == 'stage' then
  redis.call('RPUSH', KEYS[5], ARGV[2])
  redis.call('EXPIRE', KEYS[5], ARGV[3])
elseif step == 'publish' then
  local id = ARGV[2] .. '-0'
  if redis.call('LLEN', KEYS[5]) ~= tonumber(ARGV[3]) or #redis.call('XRANGE', KEYS[2], id, id) == 0 then
    redis.call('DEL', KEYS[5])
    return 0
  end
  redis.call('RENAME', KEYS[5], KEYS[6])
  redis.call('PERSIST', KEYS[6])
  redis.call('HSET', KEYS[3], ARGV[2], ARGV[4])
elseif step == 'bind' then
  redis.call('HSETNX', KEYS[4], 'id', ARGV[2])
elseif step == 'confirm' then
  if archive[1] ~= ARGV[2] or (archive[2] or '0') ~= ARGV[3] then return 0 end
  redis.call('HSET', KEYS[4], 'seq', ARGV[4], 'chain', ARGV[5])
elseif step == 'trim' then
  if (archive[1] or '') ~= ARGV[2] or redis.call('HEXISTS', KEYS[3], ARGV[3]) == 0 then return 0 end
  if archive[1] and tonumber(archive[2] or '0') < tonumber(ARGV[3]) then return 0 end
  redis.call('XTRIM', KEYS[2], 'MINID', ARGV[4] .. '-0')
  for i = 5, #KEYS do redis.call('UNLINK', KEYS[i]) end
end
return 1
