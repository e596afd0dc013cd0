"""A TCP proxy on loopback that fails on demand."""

import contextlib
import socket
import threading

_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"
_REFUSAL = b"HTTP/1.1 503 Slow Down\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (
    len(_SLOW_DOWN),
    _SLOW_DOWN,
)


class Proxy:
    """`mode` is `pass`, or one of these.

    drop    connections close at once
    hang    nothing ever comes back
    refuse  every request gets S3's 503
    lose    the server carries a request out, and its reply is lost
    """

    def __init__(self, url):
        self._target = ("127.0.0.1", int(url.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._mode, self._open, self._lock = "pass", [], threading.Lock()
        self.spoiled = 0
        """How many connections have been made in another mode than `pass`."""
        threading.Thread(target=self._accept, daemon=True).start()

    def set(self, mode):
        with self._lock:
            self._mode, connections, self._open = mode, self._open, []
        for connection in connections:
            _hang_up(connection)

    def close(self):
        self.set("drop")
        _hang_up(self._listener)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                with self._lock:  # or a connection could outlive its mode
                    self._open.append(client)
                    mode = self._mode
                self.spoiled += mode != "pass"
                if mode != "hang":
                    threading.Thread(target=self._serve, args=(client, mode), daemon=True).start()

    def _serve(self, client, mode):
        with contextlib.suppress(OSError):
            if mode == "refuse":
                client.recv(1 << 16)
                client.sendall(_REFUSAL)
                while client.recv(1 << 16):  # unread bytes would turn the reply into a reset
                    pass
            elif mode != "drop":
                server = socket.create_connection(self._target)
                threading.Thread(target=_pump, args=(client, server), daemon=True).start()
                server.recv(1) if mode == "lose" else _pump(server, client)
        _hang_up(client)


def _pump(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    _hang_up(sink)


def _hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
