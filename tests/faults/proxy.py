"""A TCP proxy on loopback that fails on demand."""

import contextlib
import socket
import threading


class Proxy:
    """`mode` is `pass`, `drop` (connections close at once) or `hang` (nothing ever comes back)."""

    def __init__(self, url):
        self._target = ("127.0.0.1", int(url.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._mode, self._open = "pass", []
        threading.Thread(target=self._accept, daemon=True).start()

    def set(self, mode):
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
                self._open.append(client)
                if self._mode == "drop":
                    _hang_up(client)
                elif self._mode == "pass":
                    server = socket.create_connection(self._target)
                    for ends in ((client, server), (server, client)):
                        threading.Thread(target=_pump, args=ends, daemon=True).start()


def _pump(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    _hang_up(sink)


def _hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
