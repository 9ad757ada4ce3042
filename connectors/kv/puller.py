"""Decode's side: pulls the KV that a ticket names."""

from collections.abc import AsyncGenerator

import grpc
from torch import Tensor

from triptych.connectors import codec
from triptych.connectors.channels import Channels
from triptych.connectors.kv.leases import TRANSPORT, frame_key
from triptych.protos.internal import kv_pb2, kv_pb2_grpc


class KvLostError(Exception):
    """The KV cannot be had, and must be computed again."""


class KvPuller:
    def __init__(self) -> None:
        self._channels = Channels()

    async def pull(
        self, ticket: kv_pb2.KvTicket, start: int
    ) -> AsyncGenerator[tuple[int, Tensor], None]:
        """Yields (position, [layers, 2, tokens, kv_heads, head_dim]) up to the ticket's end."""
        if ticket.transport != TRANSPORT:
            raise KvLostError(f"the KV transport {ticket.transport!r} is unknown")
        stub = kv_pb2_grpc.KvStub(await self._channels.get(ticket.address))
        call = stub.Pull(kv_pb2.PullKvRequest(lease_id=ticket.lease_id, start=start))
        try:
            async for frame in call:
                kv = codec.decode(frame_key(ticket.lease_id, start), frame.entry)["kv"]
                yield start, kv
                start += kv.shape[2]
        except grpc.aio.AioRpcError as error:
            raise KvLostError(f"pulling KV from {ticket.address}: {error.details()}") from None
        except codec.BadEntryError as error:
            raise KvLostError(f"a KV frame from {ticket.address} is bad: {error}") from None
        finally:
            call.cancel()
        if start != ticket.tokens:
            raise KvLostError(f"{ticket.address} sent {start} of {ticket.tokens} tokens")

    async def close(self) -> None:
        await self._channels.close()
