"""A TCP tunnel on loopback that can break."""

import contextlib
import json
import socket
import threading


class Tunnel:
    def __init__(self, join_file):
        self._join_file = join_file
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.getsockname()[1]}"
        self.sent_down = 0
        self.cut_next_upload = False
        self._sockets, self._silenced = [], set()
        threading.Thread(target=self._accept, daemon=True).start()

    def silence(self):
        """Nothing more passes on the connections that are open, and nobody is told."""
        self._silenced |= set(self._sockets)

    def cut(self):
        for end in list(self._sockets):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._sockets.append(self._server)
        self.cut()
        for end in self._sockets:
            end.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._server.accept()[0]
                port = int(json.loads(self._join_file.read_text())["address"].rpartition(":")[2])
                try:
                    far = socket.create_connection(("127.0.0.1", port))
                except ConnectionError:
                    near.close()
                    continue
                self._sockets += [near, far]
                for ends in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, up):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                if up and self.cut_next_upload and len(data) > 6000:  # only files are that large
                    sink.sendall(data[:3000])
                    self.cut()
                    self.cut_next_upload = False
                elif source not in self._silenced:
                    self.sent_down += 0 if up else len(data)
                    sink.sendall(data)
        if source not in self._silenced:
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)
