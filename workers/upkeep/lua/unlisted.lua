-- Whether a queued job is missing from its list. It reads the whole list unless the id is near an end.
--
-- ARGV  2 queue, 3 id
local key, id = list_key(ARGV[2]), ARGV[3]
local job = read_job(id)
if job.status ~= 'queued' or job.queue ~= ARGV[2] then return 0 end -- it may have been moved
local listed = redis.call('LPOS', key, id, 'RANK', -1, 'MAXLEN', NEAR) or redis.call('LPOS', key, id)
return listed and 0 or 1
