-- Hand a node the grants that have changed, each with its job's hash.
--
-- ARGV  6 start them at once if the node has at most this many grants (-1: always),
--       7.. the grants to look at; with none, those on the node's wake list
-- Returns for each: field, row, hash (empty if it must not run, a mark if it is too large).
local fields = {}
for i = 7, #ARGV do fields[i - 6] = ARGV[i] end
if #fields == 0 then fields = redis.call('LPOP', WAKE_PREFIX .. AGENT, 128) or {} end
local spare = ARGV[6] == '-1' and math.huge or ARGV[6] - redis.call('HLEN', GRANTS)

local found = {}
for _, field in ipairs(fields) do
  local job = field ~= '' and open_grant(field)
  if job and job.row then
    local runs = not job.verdict
    if runs and spare >= (job.unheard and 1 or 0) and job.rank == '0' then
      runs = take(job)
      if runs and job.grant ~= job.token then mark_started(job) end
    end
    found[#found + 1] = { field, job.row, runs and hash_of(job) or {} }
  end
end
return found
