"""What the API server asks a kubelet for: a container's log, and a command in it."""

import base64
import contextlib
import hashlib
import json
import os
import select
import ssl
import struct
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

# Each message starts with the number of its stream.
_STDIN, _STDOUT, _STDERR, _RESULT, _CLOSE = 0, 1, 2, 3, 255
_BINARY, _END, _PING, _PONG = 2, 8, 9, 10
_ACCEPT_SUFFIX = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class KubeletServer(ThreadingHTTPServer):
    def __init__(self, certificate, pods):
        super().__init__(("", 0), _Handler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*certificate)
        self.socket, self.pods = context.wrap_socket(self.socket, server_side=True), pods

    def server_bind(self):
        # The base class would look the machine's name up.
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, rbufsize = "HTTP/1.1", 0
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        url, self.close_connection = urlsplit(self.path), True
        _, action, _, name, _ = url.path.split("/")
        if not (pod := self.server.pods.get(name)):
            return self.send_error(404)
        if action == "containerLogs":
            self.send_response(200)
            self.end_headers()
            return self.connection.sendall(pod.log())
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        try:
            process = pod.start(parse_qs(url.query)["command"], bufsize=0, **pipes)
        except (AssertionError, AttributeError, OSError):
            return self.send_error(500, "container is not running")
        key = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + _ACCEPT_SUFFIX).encode())
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(key.digest()).decode())
        self.send_header("Sec-WebSocket-Protocol", "v5.channel.k8s.io")
        self.end_headers()
        with process, contextlib.suppress(OSError, EOFError):
            self._relay(process)

    def _relay(self, process):
        """One thread does both directions, since a TLS socket must not be shared."""
        outputs, unwritten = {process.stdout: _STDOUT, process.stderr: _STDERR}, b""
        os.set_blocking(process.stdin.fileno(), False)
        while outputs:
            poll = select.poll()
            for pipe in outputs:
                poll.register(pipe, select.POLLIN)
            poll.register(
                *(
                    (process.stdin, select.POLLOUT)
                    if unwritten
                    else (self.connection, select.POLLIN)
                )
            )
            is_buffered = not unwritten and self.connection.pending()
            ready = dict(poll.poll(0 if is_buffered else None))
            for pipe in [one for one in outputs if one.fileno() in ready]:
                if chunk := pipe.read(1 << 16):
                    self._send(_BINARY, bytes([outputs[pipe]]) + chunk)
                else:
                    del outputs[pipe]
            if unwritten:
                try:
                    unwritten = unwritten[process.stdin.write(unwritten) or 0 :]
                except BrokenPipeError:
                    unwritten = b""
            elif is_buffered or self.connection.fileno() in ready:
                unwritten = self._receive(process)
        code = process.wait()
        cause = {"reason": "ExitCode", "message": str(code % 256)}
        failure = {"status": "Failure", "reason": "NonZeroExitCode", "details": {"causes": [cause]}}
        self._send(
            _BINARY,
            bytes([_RESULT]) + json.dumps(failure if code else {"status": "Success"}).encode(),
        )
        self._send(_END, struct.pack("!H", 1000))

    def _send(self, kind, payload):
        length = len(payload)
        size = struct.pack("!B", length) if length < 126 else struct.pack("!BQ", 127, length)
        self.connection.sendall(bytes([0x80 | kind]) + size + payload)

    def _read(self, count):
        data = b""
        while len(data) < count:
            if not (more := self.connection.recv(count - len(data))):
                raise EOFError
            data += more
        return data

    def _receive(self, process):
        """Reads one frame, and returns what it has for stdin."""
        first, length = self._read(2)
        kind, length = first & 0xF, length & 0x7F
        if length >= 126:
            length = int.from_bytes(self._read(2 if length == 126 else 8))
        mask = (self._read(4) * (length // 4 + 1))[:length]
        payload = (int.from_bytes(self._read(length)) ^ int.from_bytes(mask)).to_bytes(length)
        if kind == _END:
            raise EOFError
        if kind == _PING:
            self._send(_PONG, payload)
        elif kind == _BINARY and payload == bytes([_CLOSE, _STDIN]):
            process.stdin.close()
        elif kind == _BINARY:
            return payload[1:]
        # A frame of kind 0 continues the last message.
        return payload if kind == 0 else b""
