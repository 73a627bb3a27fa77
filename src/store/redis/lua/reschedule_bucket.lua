-- Sets a bucket's score in `key`, the shard's `buckets`, to its first deadline.
-- Arguments: the shard's key prefix; the bucket's name

local has_written
local function reschedule_bucket(key, first)
  local bucket = ARGV[first + 1]
  local deadline = redis.call('ZRANGE', ARGV[first] .. bucket, '0', '0', 'WITHSCORES')[2]
  -- Redis checks its memory limit at a script's first write only, and always allows a removal.
  if not (deadline and has_written) then has_written = redis.call('ZREM', key, bucket) end
  return deadline and redis.call('ZADD', key, deadline, bucket) or 0
end

return run_batch(reschedule_bucket)
