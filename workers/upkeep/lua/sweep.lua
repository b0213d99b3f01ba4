-- Pass some list entries.
--
-- ARGV  2 queue, 3 "1" if covered, 4.. the ids
-- Returns the jobs to announce, each as: id, enqueued_at, ticket, options, timeout, actor, the
-- timeout's mark, name, the start of its description, and a program's arguments.
local found = {}
for at = 4, #ARGV do
  if classify(ARGV[2], ARGV[3] == '1', ARGV[at], found) == 'dead' then
    unlist(ARGV[2], ARGV[at])
  end
end
return found
