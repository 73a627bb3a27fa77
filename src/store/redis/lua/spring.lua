-- Touches a Spring session as Spring would, unless it has changed or ended since it was read.
-- KEYS: the hash; in the indexed repository, the key whose expiry is the event, the minute's set, and
-- the sorted set that WebFlux uses instead

local read_time, read_interval, expired_field, read_expired, new_time, interval_ms, deadline, set_member,
  sorted_set_member = unpack(ARGV)
local time, interval, expired =
  unpack(redis.call('HMGET', KEYS[1], 'lastAccessedTime', 'maxInactiveInterval', expired_field))
-- Spring Security marks a session as expired without changing its time.
if time ~= read_time or interval ~= read_interval or (expired or '') ~= read_expired then return 0 end
redis.call('HSET', KEYS[1], 'lastAccessedTime', new_time)
if tonumber(interval_ms) < 0 then return 1 end
local is_indexed = redis.call('PEXPIRE', KEYS[2], interval_ms) == 1
local ttl = string.format('%d', interval_ms + (is_indexed and 300000 or 0))
redis.call('PEXPIRE', KEYS[1], ttl)
if not is_indexed then return 1 end
if redis.call('EXISTS', KEYS[4]) == 1 then
  redis.call('ZADD', KEYS[4], 'XX', deadline, sorted_set_member)
else
  redis.call('SADD', KEYS[3], set_member)
  redis.call('PEXPIRE', KEYS[3], ttl)
end
return 1
