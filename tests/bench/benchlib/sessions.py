"""Creates sessions in bulk: with pipelined logins or, for large counts, by copying one inside Redis."""

import contextlib
import hashlib
import json
import re
import socket
from collections.abc import Callable, Iterator

from .processes import BenchmarkError
from .stores import run_redis_cli

LOGIN_CONNECTION_COUNT = 64
HEAD_TERMINATOR = b"\r\n\r\n"
# ARGV: the template session's id, the first index, the last index. Each copy is 1 ms older than the previous.
COPY_SCRIPT = """
local function get_key_prefix(id) return 'sessiongate:v1:{' .. string.sub(id, 1, 2) .. '}:' end
local function decode_byte(digits) return string.char(tonumber(digits, 16)) end
local function decode_hex(text) return (string.gsub(text, '..', decode_byte)) end
local template = redis.call('GET', get_key_prefix(ARGV[1]) .. 's:default:' .. ARGV[1])
local deadline, touched_at = struct.unpack('>I6I6', template, 10)
local before_user, after_user = string.match(template, '^(.-u)%z%z%z.user%d+(.*)$')
for index = ARGV[2], ARGV[3] do
  local id = string.format('%02x%.32s', index % 32, redis.sha1hex(index))
  local key_prefix, user = get_key_prefix(id), string.format('user%d', index / 2)
  local member, tag = decode_hex(string.sub(id, 3)) .. 'default', string.sub(redis.sha1hex(user), 1, 12)
  local bucket = string.format('u:%03x', tonumber(string.sub(tag, 1, 4), 16) % 512)
  local record = before_user .. struct.pack('>I4', #user) .. user .. after_user
  redis.call('SET', key_prefix .. 's:default:' .. id, record, 'PX', 86400000)
  redis.call('ZADD', key_prefix .. 'activity', string.format('%d', 1e13 + touched_at - index), member)
  redis.call('ZADD', key_prefix .. bucket, string.format('%d', deadline - index), decode_hex(tag) .. member)
  redis.call('ZADD', key_prefix .. 'buckets', 'LT', string.format('%d', deadline - index), bucket)
end
return 'copied'
"""
# The equivalent of COPY_SCRIPT for the nginx + Lua peer.
COPY_PEER_SCRIPT = """
for index = ARGV[2], ARGV[3] do redis.call('COPY', ARGV[1], string.format('%032x', index)) end
return 'copied'
"""
# ARGV: a session id. Moves the four times of its record back by 2 minutes.
BACKDATE_SCRIPT = """
local key = 'sessiongate:v1:{' .. string.sub(ARGV[1], 1, 2) .. '}:s:default:' .. ARGV[1]
local times = { struct.unpack('>I6I6I6I6', redis.call('GET', key), 10) }
for index = 1, 4 do redis.call('SETRANGE', key, 3 + 6 * index, struct.pack('>I6', times[index] - 120000)) end
return 'backdated'
"""
CookieLookup = Callable[[int], str]


def build_attributes_json(count: int) -> str:
    return json.dumps({f"attr{index}": "x" * 40 for index in range(count)}, separators=(",", ":"))


@contextlib.contextmanager
def open_connections(port: int, count: int = LOGIN_CONNECTION_COUNT) -> Iterator[list[socket.socket]]:
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=30))
            for _ in range(count)
        ]


def send_pipelined(clients: list[socket.socket], requests: list[str], terminator: bytes) -> bytes:
    """Pipelines `requests`, and returns the responses. Each must contain `terminator` only at its end."""
    batches = [requests[index :: len(clients)] for index in range(len(clients))]
    for client, batch in zip(clients, batches, strict=True):
        client.sendall("".join(batch).encode())
    responses = []
    for client, batch in zip(clients, batches, strict=True):
        received = b""
        while received.count(terminator) < len(batch):
            chunk = client.recv(1 << 20)
            received += chunk
            if not chunk or re.search(rb"HTTP/1.1 [45]", received):
                raise BenchmarkError(f"a request failed: {received[-500:]!r}")
        responses.append(received)
    return b"".join(responses)


def send_logins(port: int, logins: list[str]) -> list[str]:
    """Sends `logins`, whose responses must have no body, and returns the cookies that each response sets."""
    batch_size, cookies = 20 * LOGIN_CONNECTION_COUNT, []
    with open_connections(port) as clients:
        for offset in range(0, len(logins), batch_size):
            responses = send_pipelined(clients, logins[offset : offset + batch_size], HEAD_TERMINATOR)
            heads = responses.split(HEAD_TERMINATOR)[:-1]
            cookies += ["; ".join(re.findall(r"(?i)set-cookie: ([^;\r]+)", head.decode())) for head in heads]
    if not all(cookies):
        raise BenchmarkError("a login response has no Set-Cookie header")
    return cookies


def run_script(redis_port: int, script: str, expected: str, *arguments: object) -> None:
    reply = run_redis_cli(redis_port, "EVAL", script, "0", *map(str, arguments))
    if reply.strip() != expected:
        raise BenchmarkError(reply)


def copy_session(redis_port: int, template: str, indexes: range, script: str = COPY_SCRIPT) -> None:
    # In batches, so that no script blocks Redis for longer than the proxy's store timeout.
    for first_index in indexes[::5000]:
        run_script(
            redis_port, script, "copied", template, first_index, min(first_index + 5000, indexes.stop) - 1
        )


def clone_sessiongate_session(redis_port: int, cookie: str, count: int) -> CookieLookup:
    """Copies the session of `cookie` `count` times. The copies share its secret, and are all due for a touch.

    That is realistic, since few of so many sessions were used in the last minute. Fresh copies would
    also become due during a run, at a different time for each proxy.
    """
    name, template, secret = re.split("[=.]", cookie)
    run_script(redis_port, BACKDATE_SCRIPT, "backdated", template)
    copy_session(redis_port, template, range(count))
    return lambda index: f"{name}={index % 32:02x}{hashlib.sha1(b'%d' % index).hexdigest():.32}.{secret}"


def clone_peer_session(redis_port: int, cookie: str, count: int) -> CookieLookup:
    name, template = cookie.split("=")
    copy_session(redis_port, template, range(count), COPY_PEER_SCRIPT)
    return lambda index: f"{name}={index:032x}"
