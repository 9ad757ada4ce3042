"""A gated delta layer's prefill as matrix products, a chunk of tokens at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from triptych.runners.backends.interface import GatedDeltaRule
from triptych.runners.backends.torch.eager import normalize

CHUNK = 64

# Takes queries, keys and values of [rows, heads, width]; the logarithms of the decays and the write
# strengths, of [rows, heads]; and the state, of [heads, key_dim, value_dim]. All are in float32.
# Returns the results and the new state.
DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def prefill(x: Tensor, op: GatedDeltaRule, slot: Tensor, out: Tensor, rule: DeltaRule) -> None:
    """Advances one sequence's slot over its rows."""
    rows = len(x)
    keys = op.key_heads * op.key_dim
    mixed, gate, strength, step = torch.split(x, op.widths, dim=1)
    past, memory = torch.split(slot, op.slot_widths)
    window = torch.cat([past.view(-1, mixed.shape[1]), mixed])
    past.copy_(window[rows:].flatten())
    convolved = window[:rows] * op.filter[0]
    for tap in range(1, len(op.filter)):
        convolved.addcmul_(window[tap : tap + rows], op.filter[tap])
    both, v = functional.silu(convolved, inplace=True).tensor_split([2 * keys], dim=1)
    both = both.view(rows, 2 * op.key_heads, op.key_dim)
    both = both * (both.square().sum(2, keepdim=True) + 1e-6).rsqrt()
    q, k = both.repeat_interleave(op.heads // op.key_heads, dim=1).chunk(2, dim=1)
    decay = op.rates * functional.softplus(step + op.step_bias)
    v = v.view(rows, op.heads, -1)
    state = memory.view(op.heads, op.key_dim, -1)
    results, new_state = rule(q, k, v, decay, strength.float().sigmoid(), state)
    state.copy_(new_state)
    torch.mul(normalize(results, op.norm).flatten(1), functional.silu(gate), out=out)


def torch_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The DeltaRule in plain torch. Only one product for each chunk must wait for the last."""
    rows = len(q)
    key_dim = q.shape[2]

    def chunks(x: Tensor) -> Tensor:
        """Returns [chunks, heads, CHUNK, width]. A row of padding neither decays nor writes."""
        padded = functional.pad(x, (0, 0, 0, 0, 0, -rows % CHUNK))
        return padded.view(-1, CHUNK, *x.shape[1:]).transpose(1, 2)

    q, k, v, decay, strength = map(chunks, (q, k, v, decay[..., None], strength[..., None]))
    decay = decay.cumsum(2)  # Since the chunk began.
    between = (decay - decay.mT).tril().exp().tril()  # From the column's token to the row's.
    # Each token writes what the state lacks of its value, after the earlier tokens' writes. That
    # is a triangular system, whose solution is writes = fresh - recalled @ state.
    overlaps = strength * (k @ k.mT) * between
    targets = strength * torch.cat([v, k * decay.exp()], dim=3)
    solved = torch.linalg.solve_triangular(overlaps, targets, upper=False, unitriangular=True)
    fresh, recalled = solved.tensor_split([v.shape[3]], dim=3)

    whole = decay[:, :, -1:]
    lasting_keys = (k * (whole - decay).exp()).mT
    kept = whole.exp() * torch.eye(key_dim, device=k.device) - lasting_keys @ recalled
    states = [state]
    for factor, term in zip(kept, lasting_keys @ fresh, strict=True):
        states.append(torch.baddbmm(term, factor, states[-1]))
    before = torch.stack(states[:-1])
    results = (q * decay.exp()) @ before + (q @ k.mT * between) @ (fresh - recalled @ before)
    return results.transpose(1, 2).flatten(0, 1)[:rows] * key_dim**-0.5, states[-1]


def fla_rule(dtype: torch.dtype) -> DeltaRule:
    """Returns flash-linear-attention's DeltaRule, whose products are in this 16-bit type."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    def rule(
        q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        q, k, v, strength = (x[None].to(dtype) for x in (q, k, v, strength))
        results, states = chunk_gated_delta_rule(
            q,
            k,
            v,
            g=decay[None],
            beta=strength,
            initial_state=state[None],
            output_final_state=True,
        )
        return results[0], states[0]

    return rule
