"""The portable transport: TCP, straight from one replica's memory into the other's."""

import socket

import numpy as np

from triptych.connectors.tls import SERVICE_NAME, MutualTls
from triptych.connectors.transports import sockets
from triptych.connectors.transports.exports import KEY_BYTES, Exports, read_checked
from triptych.connectors.transports.interface import Memory, Region, piece_bytes
from triptych.protos.internal.transport_pb2 import MemoryOffer

PIECE_BYTES = 16 << 20  # With pieces of 2 MB, the socket reaches half its rate.
CONNECT_SECONDS = 1  # A firewall may drop the port silently, and gRPC then serves instead.


class TcpTransport(sockets.SocketTransport):
    """From its first export on, it listens on a port that the system chooses."""

    name = "tcp"

    def __init__(self, exports: Exports, host: str, timeout: float, tls: MutualTls | None) -> None:
        super().__init__(exports, timeout)
        self._host = host
        self._tls = tls

    def export(self, memory: Memory) -> bytes:
        if not self._listener:
            family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
            self._listener = self._listen(socket.create_server((self._host, 0), family=family))
        return b"%d" % self._listener.getsockname()[1]

    def _serve(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not self._tls:
            return self._send_regions(connection)
        # Wrapping takes a socket over, and the server needs its own to shut the connection down.
        with connection.dup() as duplicate:
            duplicate.settimeout(sockets.KEY_SECONDS)
            context = self._tls.current().server_context
            with context.wrap_socket(duplicate, server_side=True) as secured:
                self._send_regions(secured)

    def _send_regions(self, connection: socket.socket) -> None:
        sockets.receive_into(connection, key := bytearray(KEY_BYTES))
        memory = self._exports.find(bytes(key))
        for offset, size, _ in sockets.requests(connection):
            connection.sendall(read_checked(memory, offset, size).data)

    def connect(self, offer: MemoryOffer, target: Memory) -> "TcpConnection":
        address = offer.address.rpartition(":")[0].strip("[]"), int(offer.descriptors[self.name])
        connection = socket.create_connection(address, CONNECT_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls:
            connection.settimeout(self._timeout)
            context = self._tls.current().client_context
            connection = context.wrap_socket(connection, server_hostname=SERVICE_NAME)
        sockets.set_timeout(connection, self._timeout)
        connection.sendall(offer.key)
        return TcpConnection(connection, piece_bytes(offer, target, PIECE_BYTES), target)


class TcpConnection(sockets.SocketConnection):
    def __init__(self, connection: socket.socket, piece_bytes: int, target: Memory) -> None:
        super().__init__(connection, piece_bytes, target)
        self._staging = np.empty(piece_bytes, np.uint8)

    def receive(self, piece: Region, slot: int) -> None:
        if (host := self.target.host) is not None:
            sockets.receive_into(self.socket, host[piece.target : piece.target + piece.size])
        else:
            sockets.receive_into(self.socket, data := self._staging[: piece.size])
            self.target.write(piece.target, data)
