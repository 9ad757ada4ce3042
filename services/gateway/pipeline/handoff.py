"""The gateway's part in a hand-off: it joins a prefill call to a decode call, and carries no KV."""

import asyncio
from collections.abc import Awaitable, Callable

from grpc import StatusCode

from triptych.protos.internal import kv_pb2, lm_pb2
from triptych.services.gateway.pipeline.context import RequestContext
from triptych.services.gateway.pipeline.lm_call import LmCall
from triptych.services.gateway.routing.peer import PeerError

# What an attempt's calls report, in order. None says that the answer is complete.
Inbox = asyncio.Queue[tuple[LmCall, lm_pb2.LmEvent | Exception | None]]


async def hand_off(
    prefill: LmCall,
    inbox: Inbox,
    open_decode: Callable[[kv_pb2.KvTicket], Awaitable[LmCall]],
    ctx: RequestContext,
) -> LmCall | None:
    """Returns the decode call once it has the KV and the first token; or None if that token has
    ended the answer. Raises PeerError.

    Decode starts at prefill's first lease, and reads while prefill computes. If prefill preempts
    the prompt meanwhile, that decode call loses its lease, and another starts with the next one.
    A decode replica that lacks the adapter is sent it, while prefill goes on.
    """
    ticket: kv_pb2.KvTicket | None = None
    first_token: int | None = None
    decode: LmCall | None = None
    while True:
        call, event = await inbox.get()
        if event is None:
            return None
        if call.closed:
            continue
        if isinstance(event, Exception):
            code = event.code if call is decode and isinstance(event, PeerError) else None
            lost_lease = code is StatusCode.ABORTED and first_token is None
            if not lost_lease and code is not StatusCode.NOT_FOUND:
                raise event
            call.close()
            if lost_lease:
                continue
            await call.peer.send_adapter("lm", ctx.adapter.parts["lm"])
        elif event.HasField("pulled"):
            prefill.ended = True
            prefill.close()
            pulled = event.pulled
            ctx.timeline.add("transfer", call.replica, call.opened, pulled.tokens, pulled.seconds)
            return call
        elif event.HasField("handoff"):
            ticket = event.handoff.ticket
            prefill.keep_renewing_lease(event.handoff.lease_seconds)
            if decode:
                decode.close()
        else:
            first_token = event.tokens.tokens[0].id
        if ticket and (not decode or decode.closed):
            decode = await open_decode(ticket)
        if decode and first_token is not None:
            decode.send_first_token(first_token)
