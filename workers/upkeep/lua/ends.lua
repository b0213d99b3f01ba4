-- Which lists have an entry at either end that the sweep has not passed.
--
-- ARGV  2.. each queue as: name, "1" if covered
local found = {}
for at = 2, #ARGV, 2 do
  local key, covered = list_key(ARGV[at]), ARGV[at + 1] == '1'
  local last = redis.call('LINDEX', key, -1)
  if last and not (swept(last, covered) and swept(redis.call('LINDEX', key, 0), covered)) then
    found[#found + 1] = ARGV[at]
  end
end
return found
