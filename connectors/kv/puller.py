"""Decode's side: pulls the KV that a ticket names."""

from collections.abc import AsyncGenerator

import grpc
from torch import Tensor

from triptych.connectors import codec
from triptych.connectors.channels import ChannelConfig, ChannelPool
from triptych.connectors.kv.leases import TRANSPORT, frame_key, frame_length
from triptych.protos.internal import kv_pb2, kv_pb2_grpc


class KvLostError(Exception):
    """The KV cannot be had, and must be computed again."""


def read_frame(ticket: kv_pb2.KvTicket, start: int, entry: bytes) -> Tensor:
    """Raises BadEntryError unless it is KV from `start` on, within the ticket."""
    kv = codec.decode(frame_key(ticket.lease_id, start), entry).get("kv")
    if kv is not None and 0 <= start - ticket.tokens < ticket.state_frames:
        return kv
    if kv is None or kv.ndim != 5 or not 0 < kv.shape[2] <= ticket.tokens - start:
        raise codec.BadEntryError("it holds no KV for these positions")
    return kv


class KvPuller:
    def __init__(self, channel_config: ChannelConfig) -> None:
        self._channels = ChannelPool(channel_config)

    async def pull(
        self, ticket: kv_pb2.KvTicket, start: int
    ) -> AsyncGenerator[tuple[int, Tensor], None]:
        """Yields each frame with its position, up to the ticket's end."""
        if ticket.transport != TRANSPORT:
            raise KvLostError(f"the KV transport {ticket.transport!r} is unknown")
        stub = kv_pb2_grpc.KvStub(await self._channels.get(ticket.address))
        request = kv_pb2.PullKvRequest(lease_id=ticket.lease_id, start=start)
        call = stub.Pull(request, metadata=self._channels.channel_config.metadata)
        try:
            async for frame in call:
                kv = read_frame(ticket, start, frame.entry)
                yield start, kv
                start += frame_length(ticket, start, kv)
        except grpc.aio.AioRpcError as error:
            raise KvLostError(f"pulling KV from {ticket.address}: {error.details()}") from None
        except codec.BadEntryError as error:
            raise KvLostError(f"a KV frame from {ticket.address} is bad: {error}") from None
        finally:
            call.cancel()
        if start != ticket.tokens + ticket.state_frames:
            raise KvLostError(f"{ticket.address} sent {start} of {ticket.tokens} tokens")

    async def close(self) -> None:
        await self._channels.close()
