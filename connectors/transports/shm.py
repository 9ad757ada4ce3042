"""Shared memory between two replicas of one Linux host.

The reader makes a small window and passes it over a Unix socket. The exporter copies a piece into
one half while the reader empties the other. The KV pool itself is not shared, since shared memory
gets no huge pages by default, and filling it would then cost prefill more than both copies do.

The window has no name and is not in /dev/shm, so it needs no space there, and it ends with the
last process that maps it, however that process ends.
"""

import mmap
import os
import secrets
import socket
import sys

import numpy as np

from triptych.connectors.transports import sockets
from triptych.connectors.transports.exports import KEY_BYTES, read_checked
from triptych.connectors.transports.interface import Bytes, Memory, Region, piece_bytes
from triptych.protos.internal.transport_pb2 import MemoryOffer


def _map_slots(descriptor: int) -> Bytes:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8).reshape(sockets.SLOTS, -1)


class ShmTransport(sockets.SocketTransport):
    name = "shm"

    def export(self, memory: Memory) -> bytes | None:
        if not self._listener and sys.platform == "linux":
            address = b"\0triptych-" + secrets.token_hex(16).encode()  # It is in no folder.
            self._listener = self._listen(socket.create_server(address, family=socket.AF_UNIX))
        return self._listener.getsockname() if self._listener else None

    def _serve(self, connection: socket.socket) -> None:
        key, descriptors, *_ = socket.recv_fds(connection, KEY_BYTES, 1)
        try:
            memory = self._exports.find(key)
            slots = _map_slots(descriptors[0])
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        for offset, size, slot in sockets.requests(connection):
            slots[slot, :size] = read_checked(memory, offset, size)
            connection.sendall(b"\1")

    def connect(self, offer: MemoryOffer, target: Memory) -> "ShmConnection | None":
        connection = socket.socket(socket.AF_UNIX)
        size = piece_bytes(offer, target)
        sockets.set_timeout(connection, self._timeout)
        if connection.connect_ex(offer.descriptors[self.name]):  # It is on another host.
            connection.close()
            return None
        with os.fdopen(os.memfd_create("triptych-window"), "r+b") as window:
            # Now, so that a lack of memory is an error here and not a signal during a copy.
            os.posix_fallocate(window.fileno(), 0, sockets.SLOTS * size)
            socket.send_fds(connection, [offer.key], [window.fileno()])
            return ShmConnection(connection, _map_slots(window.fileno()), target)


class ShmConnection(sockets.SocketConnection):
    def __init__(self, connection: socket.socket, slots: Bytes, target: Memory) -> None:
        super().__init__(connection, slots.shape[1], target)
        self._slots = slots

    def receive(self, piece: Region, slot: int) -> None:
        sockets.receive_into(self.socket, bytearray(1))
        self.target.write(piece.target, self._slots[slot, : piece.size])

    def close(self) -> None:
        super().close()
        del self._slots  # A failure's traceback may keep this object, but must not keep the window.
