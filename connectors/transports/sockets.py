"""What the TCP and shared-memory transports share: requests for regions, over a stream socket.

A reader sends an export's key. Then it sends a REQUEST for each piece, a few ahead of the replies.
"""

import contextlib
import logging
import socket
import ssl
import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from triptych.connectors.transports.exports import Exports
from triptych.connectors.transports.interface import Bytes, Memory, Region, TransportError, pieces

log = logging.getLogger(__name__)

REQUEST = struct.Struct("<QQI")  # A piece's offset, its size, and its slot.
SLOTS = 2  # The pieces in flight: the exporter fills one while the reader empties another.
KEY_SECONDS = 5  # How long a new connection may take to show its key.
SERVER_IDLE_SECONDS = 60  # Readers close an idle connection far sooner, unless they are cut off.


def set_timeout(connection: socket.socket, seconds: float) -> None:
    """Leaves the waiting to the kernel. With Python's own timeout, each packet takes the GIL."""
    if isinstance(connection, ssl.SSLSocket):  # It would retry for ever after the kernel's timeout.
        connection.settimeout(seconds)
        return
    connection.settimeout(None)
    timeval = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, timeval)


def receive_into(connection: socket.socket, buffer: Bytes | bytearray) -> None:
    rest = memoryview(buffer)  # type: ignore[arg-type]
    flags = 0 if isinstance(connection, ssl.SSLSocket) else socket.MSG_WAITALL
    while rest:
        if not (count := connection.recv_into(rest, len(rest), flags)):
            raise TransportError("the other end has closed the connection")
        rest = rest[count:]


def requests(connection: socket.socket) -> Iterator[tuple[int, ...]]:
    """A reader's requests, for an exporter that has checked its key."""
    set_timeout(connection, SERVER_IDLE_SECONDS)
    while True:
        receive_into(connection, request := bytearray(REQUEST.size))
        yield REQUEST.unpack(request)


class SocketTransport(ABC):
    """Gives each connection a thread, so that no byte passes through an event loop."""

    def __init__(self, exports: Exports, timeout: float) -> None:
        self._exports = exports
        self._timeout = timeout
        self._listener: socket.socket | None = None  # The first export opens it.
        self._sockets: set[socket.socket] = set()

    @abstractmethod
    def _serve(self, connection: socket.socket) -> None:
        """Checks a reader's key, and answers its requests until the connection ends."""

    def _listen(self, listener: socket.socket) -> socket.socket:
        self._sockets.add(listener)
        threading.Thread(
            target=self._accept, args=[listener], name="transport", daemon=True
        ).start()
        return listener

    def _accept(self, listener: socket.socket) -> None:
        while listener.fileno() >= 0:
            try:
                connection = listener.accept()[0]
            except OSError:  # It is closing, or out of descriptors.
                threading.Event().wait(0.1)
            else:
                self._sockets.add(connection)
                threading.Thread(target=self._run, args=[connection], daemon=True).start()

    def _run(self, connection: socket.socket) -> None:
        try:
            with connection, contextlib.suppress(OSError, TransportError):
                set_timeout(connection, KEY_SECONDS)
                self._serve(connection)
        except Exception:
            log.exception("Exported memory could not be read.")
        self._sockets.discard(connection)

    def close(self) -> None:
        for each in list(self._sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        if self._listener:
            self._listener.close()


class SocketConnection(ABC):
    def __init__(self, connection: socket.socket, piece_bytes: int, target: Memory) -> None:
        self.socket = connection
        self.piece_bytes = piece_bytes
        self.target = target

    def read(self, regions: Sequence[Region]) -> None:
        wanted = list(pieces(regions, self.piece_bytes))
        for number in range(len(wanted) + SLOTS):
            if number >= SLOTS:
                self.receive(wanted[number - SLOTS], number % SLOTS)
            if number < len(wanted):
                piece = wanted[number]
                self.socket.sendall(REQUEST.pack(piece.source, piece.size, number % SLOTS))

    @abstractmethod
    def receive(self, piece: Region, slot: int) -> None:
        """Waits for the reply to one request, and writes the piece to its target."""

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            # An SSLSocket's own method would first switch the reading thread to clear text.
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()
