"""A loopback HTTP proxy that stands before a test server and makes it slow or faulty.

`python -m support.proxy PORT LATENCY BYTES_PER_SECOND` runs one in a process of its own, and prints its endpoint.
"""

import socket
import struct
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote

_PIECE = 512 << 10
FAULTS = ("503", "400", "403", "501", "web page", "reset", "stall", "deaf", "lose reply", "corrupt")
"""`reset` and `stall` strike halfway through the body. `deaf` neither reads nor answers. `corrupt` flips a bit."""
_REPLIES = {
    "503": (503, "<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"),
    "400": (400, "<Error><Code>InvalidRequest</Code><Message>Too large.</Message></Error>"),
    "403": (403, "<Error><Code>AccessDenied</Code><Message>Access Denied.</Message></Error>"),
    "501": (501, "<Error><Code>NotImplemented</Code><Message>Not implemented.</Message></Error>"),
    "web page": (200, "<html><body>Down for maintenance</body></html>"),
}


@dataclass
class Request:
    method: str
    target: str
    headers: dict

    @property
    def size(self):
        return int(self.headers.get("content-length", 0))


@dataclass
class Rule:
    fault: str
    method: str | None
    containing: str
    header: str | None
    times: float
    after: int
    hits: int = 0

    def strikes(self, request):
        if self.method not in (None, request.method) or self.containing not in request.target:
            return False
        if self.header and self.header not in request.headers:
            return False
        self.after -= 1
        struck = self.after < 0 and self.hits < self.times
        self.hits += struck
        return struck


class _HangUp(Exception):
    pass


class Proxy:
    def __init__(self, upstream_port, latency=0.0, bytes_per_second=None):
        """`latency` is added to each request, and `bytes_per_second` limits each connection."""
        self.upstream_port, self.latency, self.bytes_per_second = upstream_port, latency, bytes_per_second
        self.requests = []
        self._rules, self._clients, self._lock = [], set(), threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.heal()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def fail(self, fault, method=None, containing="", *, header=None, times=float("inf"), after=0):
        """Strike matching requests `times` times, once `after` of them have passed."""
        assert fault in FAULTS
        self._rules.append(rule := Rule(fault, method, containing, header, times, after))
        return rule

    def outage(self):
        return self.fail("reset")

    def heal(self):
        """End every fault, and the connections that one has left hanging."""
        self._rules = []
        for client in list(self._clients):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        self._clients.add(client)
        with suppress(OSError, _HangUp), client, socket.create_connection(("127.0.0.1", self.upstream_port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with client.makefile("rb") as from_client, server.makefile("rb") as from_server:
                while self._exchange(client, from_client, server, from_server):
                    pass
        self._clients.discard(client)

    def _exchange(self, client, from_client, server, from_server):
        """One request and its reply. Returns whether the connection stays open."""
        lines, headers = _read_head(from_client)
        method, target, _ = lines[0].decode().split(" ")
        request = Request(method, unquote(target), headers)
        with self._lock:
            self.requests.append(request)
            fault = next((rule.fault for rule in self._rules if rule.strikes(request)), None)
        time.sleep(self.latency)
        if fault == "deaf" or (fault in ("reset", "stall") and method != "GET" and not request.size):
            self._break(client, fault)
        if "expect" in headers:
            client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        if fault in _REPLIES:
            from_client.read(request.size)
            status, text = _REPLIES[fault]
            body = "" if method == "HEAD" else text
            client.sendall(f"HTTP/1.1 {status} Fault\r\nContent-Length: {len(text)}\r\n\r\n{body}".encode())
            return True
        server.sendall(b"".join(lines))
        self._relay(from_client, server, request.size, fault if request.size else None, client)

        status = 100
        while status == 100:
            lines, headers = _read_head(from_server)
            status = int(lines[0].split()[1])
        if fault == "lose reply":
            self._break(client, "reset")
        client.sendall(b"".join(lines))
        fault = None if request.size else fault
        if method == "HEAD" or status in (204, 304):
            pass
        elif "content-length" in headers:
            self._relay(from_server, client, int(headers["content-length"]), fault, client)
        else:
            size = None
            while size != 0:
                client.sendall(line := from_server.readline())
                self._relay(from_server, client, (size := int(line, 16)) + 2, fault, client)
        return headers.get("connection") != "close"

    def _relay(self, source, sink, size, fault, client):
        left = size // 2 if fault in ("reset", "stall") else size
        buffer, due = memoryview(bytearray(min(left, _PIECE))), time.monotonic()
        while left:
            count = source.readinto(buffer[:left])
            if not count:
                raise _HangUp
            left -= count
            if fault == "corrupt" and not left:
                buffer[count - 1] ^= 1
            if self.bytes_per_second:  # time lost to a slow peer is not made up by more than one piece
                due = max(due, time.monotonic() - _PIECE / self.bytes_per_second) + count / self.bytes_per_second
                time.sleep(max(0, due - time.monotonic()))
            sink.sendall(buffer[:count])
        if fault in ("reset", "stall"):
            self._break(client, fault)

    def _break(self, client, fault):
        rules = self._rules
        while fault != "reset" and self._rules is rules:
            time.sleep(0.02)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        raise _HangUp


def _read_head(stream):
    lines = []
    while lines[-1:] != [b"\r\n"]:
        lines.append(stream.readline())
        if not lines[-1]:
            raise _HangUp
    fields = (line.decode().partition(":") for line in lines[1:-1])
    return lines, {name.lower(): value.strip() for name, _, value in fields}


if __name__ == "__main__":
    with Proxy(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])) as running:
        print(running.endpoint, flush=True)
        sys.stdin.read()  # until the parent ends
