-- Drop what is kept about a task, unless the config has it after all.
--
-- KEYS  1 the tasks' view, 2 their last due times, 3 their last jobs, 4 this task's jobs
-- ARGV  1 its name
if redis.call('HEXISTS', KEYS[1], ARGV[1]) == 0 then
  redis.call('HDEL', KEYS[2], ARGV[1])
  redis.call('HDEL', KEYS[3], ARGV[1])
  redis.call('DEL', KEYS[4])
end
