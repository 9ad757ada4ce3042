"""Doubles, on CPU tensors, of the libraries' kernels that only run on a GPU.

Torch's own dispatcher checks each call's arguments, and its meta implementation the shapes. The
assertions add what the CUDA sources require: flash_api.cpp, int4mm.cu, ScaledBlas.cpp and
GroupedBlas.cpp in torch, decode.py and batch_prefill.cu in FlashInfer, and chunk.py in fla.
"""

import collections
import itertools
import sys
import types
import warnings
from importlib.machinery import ModuleSpec

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
HALVES = torch.float16, torch.bfloat16
calls = collections.Counter()  # By the name of the double.


def on_meta(op, *args, **kwargs):
    """Runs torch's meta implementation, which takes a meta tensor for one on CUDA."""

    def meta(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    calls[op.__name__] += 1
    args, kwargs = tree_map_only(torch.Tensor, meta, (args, kwargs))
    return op(*args, **kwargs)


def result_like(meta, values):
    assert meta.shape == values.shape
    return values.to(meta.dtype).contiguous()


def is_aligned(x):
    strides = (stride * x.itemsize for stride in x.stride()[:-1])
    return x.stride(-1) == 1 and all(n % 16 == 0 for n in (x.data_ptr(), *strides))


def attend(q, k, v, seen=None, softcap=0):
    """Takes and returns [tokens, heads, head_dim]."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) / q.shape[2] ** 0.5
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    scores = scores if seen is None else scores.masked_fill(~seen, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), v)


def flash_attention(q, k, v, q_edges, k_edges, max_q, max_k, dropout, causal, debug, **options):
    arguments = q, k, v, q_edges, k_edges, max_q, max_k, dropout, causal, debug
    meta, *others = on_meta(aten._flash_attention_forward, *arguments, **options)
    before = options.pop("window_size_left", None)
    assert not options and not dropout and (causal or before is None)
    assert q.dtype == k.dtype == v.dtype in HALVES and all(map(is_aligned, (q, k, v)))
    assert k.shape == v.shape and q.shape[1] % k.shape[1] == 0
    assert q.shape[2] == k.shape[2] <= 256 and q.shape[2] % 8 == 0
    for edges, longest, x in ((q_edges, max_q, q), (k_edges, max_k, k)):
        assert edges.dtype == torch.int32 and edges.is_contiguous() and len(edges) == len(q_edges)
        assert (edges[0], edges[-1], edges.diff().max()) == (0, len(x), longest)
    results = []
    pairs = (itertools.pairwise(edges.tolist()) for edges in (q_edges, k_edges))
    for (a, b), (c, d) in zip(*pairs, strict=True):
        back = torch.arange(d - (b - a), d)[:, None] - torch.arange(c, d)
        seen = (back >= 0) & (back <= (d if before is None else before)) if causal else None
        results.append(attend(q[a:b], k[c:d], v[c:d], seen))
    unused = (torch.zeros(x.shape, dtype=x.dtype) for x in others)
    return result_like(meta, torch.cat(results)), *unused


def convert_to_int4(pairs, inner_tiles):
    meta = on_meta(aten._convert_weight_to_int4pack, pairs, inner_tiles)
    assert pairs.is_contiguous() and inner_tiles in (2, 4, 8) and len(pairs) % 8 == 0
    assert pairs.shape[1] * 2 % (inner_tiles * 16) == 0
    # Thread t of a warp has row t // 4, and of each 16 bytes those from t % 4 on, 4 apart.
    tile, outer, thread, word = torch.meshgrid(*map(torch.arange, meta.shape), indexing="ij")
    words = torch.zeros(meta.shape, dtype=torch.int64)
    for i in range(4):
        column = outer * inner_tiles * 8 + word * 16 + thread % 4 + 4 * i
        byte = pairs[tile * 8 + thread // 4, column].long()
        words |= (byte >> 4) << 4 * i | (byte & 15) << 16 + 4 * i
    words = words.int()
    unpacked[words.numpy().tobytes()] = torch.stack([pairs >> 4, pairs & 15], 2).flatten(1)
    return words


unpacked = {}  # The codes of each converted weight.


def int4_product(x, words, group_size, scales_and_zeros):
    calls["_weight_int4pack_mm"] += 1
    with FakeTensorMode() as mode:  # Its meta implementation takes only fake tensors.
        fake_x, fake_words, fake_tables = map(mode.from_tensor, (x, words, scales_and_zeros))
        meta = aten._weight_int4pack_mm(fake_x, fake_words, group_size, fake_tables)
    assert x.dtype == scales_and_zeros.dtype == torch.bfloat16 and group_size in (32, 64, 128, 256)
    assert all(each.is_contiguous() for each in (x, words, scales_and_zeros))
    assert scales_and_zeros.shape == (x.shape[1] / group_size, meta.shape[1], 2)
    # Torch's kernel for CPUs has the same arithmetic, on a layout of its own.
    codes = unpacked[words.numpy().tobytes()].int()
    packed = aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    y = aten._weight_int4pack_mm_for_cpu(x.float(), packed, group_size, scales_and_zeros.float())
    return result_like(meta, y)


def scaled(codes, scales):
    """Widens [rows, inputs] with its scales of [rows, groups]."""
    return codes.float() * scales.repeat_interleave(codes.shape[1] // scales.shape[1], 1)


def scaled_product(a, b, a_scales, b_scales, bias=None, result_scale=None, out_dtype=None):
    meta = on_meta(aten._scaled_mm, a, b, a_scales, b_scales, bias, result_scale, out_dtype)
    assert out_dtype == torch.bfloat16 and bias is None and result_scale is None
    if a_scales.shape[1] > 1:
        assert len(a) % 4 == 0
        assert (a_scales.stride(), b_scales.T.stride()) == ((1, len(a)), (1, b.shape[1]))
    return result_like(meta, scaled(a, a_scales) @ scaled(b.T, b_scales.T).T)


def scaled_grouped_product(a, b, a_scales, b_scales, ends, bias=None, result=None, out_dtype=None):
    meta = on_meta(aten._scaled_grouped_mm, a, b, a_scales, b_scales, ends, bias, result, out_dtype)
    assert a.shape[1] % 16 == b.shape[2] % 16 == 0 and len(b) < 1024 and ends[-1] == len(a)
    experts = torch.searchsorted(ends, torch.arange(len(a)), right=True)
    y = torch.einsum("ri,rio->ro", a.float(), b.float()[experts])
    return result_like(meta, y * a_scales[:, None] * b_scales[experts])


def grouped_product(a, b, ends, real=torch._grouped_mm):
    """This one runs on a CPU, but there it takes more than CUDA's kernel does."""
    on_meta(aten._grouped_mm, a, b, ends)
    return real(a, b, ends)


registrations = None  # Torch takes them back once nothing refers to this.


def install_torch_doubles(monkeypatch):
    calls.clear()
    library = torch.library.Library("aten", "IMPL")
    monkeypatch.setitem(globals(), "registrations", library)
    monkeypatch.setattr(torch, "_grouped_mm", grouped_product)
    with warnings.catch_warnings(action="ignore"):  # Of replacing a kernel.
        library.impl("_flash_attention_forward", flash_attention, "CPU")
        library.impl("_convert_weight_to_int4pack", convert_to_int4, "CPU")
        library.impl("_weight_int4pack_mm", int4_product, "CPU")
        library.impl("_scaled_mm", scaled_product, "CPU")
        library.impl("_scaled_grouped_mm", scaled_grouped_product, "CPU")


class BatchDecodeWithPagedKVCacheWrapper:
    """FlashInfer's, for graphs. A run reads only the buffers, so a replay sees the latest plan."""

    def __init__(
        self,
        float_workspace_buffer,
        *,
        kv_layout,
        use_cuda_graph,
        use_tensor_cores,
        paged_kv_indptr_buffer,
        paged_kv_indices_buffer,
        paged_kv_last_page_len_buffer,
        backend,
    ):
        assert (kv_layout, use_cuda_graph, use_tensor_cores, backend) == ("HND", True, True, "fa2")
        assert float_workspace_buffer.dtype == torch.uint8 and is_aligned(float_workspace_buffer)
        self._indptr, self._indices = paged_kv_indptr_buffer, paged_kv_indices_buffer
        self._last_lengths = paged_kv_last_page_len_buffer
        assert len(self._indptr) == len(self._last_lengths) + 1
        assert self._indptr.dtype == self._indices.dtype == self._last_lengths.dtype == torch.int32

    def plan(
        self,
        indptr,
        indices,
        last_page_len,
        num_qo_heads,
        num_kv_heads,
        head_dim,
        page_size,
        *,
        logits_soft_cap,
        q_data_type,
        kv_data_type,
    ):
        calls["flashinfer"] += 1
        assert indptr.dtype == torch.int32 and indptr[0] == 0 and indptr[-1] == len(indices)
        assert indptr.diff().min() >= 0 and 1 <= last_page_len.min() <= last_page_len.max() <= 16
        assert len(last_page_len) == len(self._last_lengths) and head_dim in (64, 128, 256)
        self._indptr.copy_(indptr)
        self._last_lengths.copy_(last_page_len)
        self._indices[: len(indices)].copy_(indices)
        self._queries, self._page = (num_qo_heads, head_dim), (num_kv_heads, page_size, head_dim)
        self._types, self._softcap = (q_data_type, kv_data_type), logits_soft_cap

    def run(self, q, paged_kv_cache, *, out):
        from support.gpus import as_one_node

        keys, values = paged_kv_cache
        assert (q.dtype, keys.dtype) == self._types and q.dtype == out.dtype in HALVES
        assert q.shape == out.shape == (len(self._last_lengths), *self._queries)
        assert keys.shape[1:] == self._page and keys.stride() == values.stride()
        assert out.is_contiguous() and all(map(is_aligned, (q, keys, values)))

        def decode():
            for row, (start, end) in enumerate(itertools.pairwise(self._indptr.tolist())):
                length = max(0, (end - start - 1) * self._page[1] + int(self._last_lengths[row]))
                own = (x[self._indices[start:end]].transpose(1, 2) for x in (keys, values))
                k, v = (x.flatten(0, 1)[:length] for x in own)
                out[row] = attend(q[row, None], k, v, softcap=self._softcap)[0]

        as_one_node(decode)


def chunk_gated_delta_rule(q, k, v, g, beta, *, initial_state, output_final_state):
    """flash-linear-attention's, as its definition: a token at a time."""
    calls["fla"] += 1
    assert q.dtype == k.dtype == v.dtype in HALVES and output_final_state
    assert q.shape == k.shape and q.shape[3] <= 256 and g.shape == beta.shape == v.shape[:3]
    assert initial_state.shape == (1, v.shape[2], k.shape[3], v.shape[3])
    state, results = initial_state[0], []
    for query, key, value, decay, strength in zip(q[0], k[0], v[0], g[0], beta[0], strict=True):
        state, key = state * decay.exp()[:, None, None], key.float()[:, :, None]
        state = state + key * ((value - (state * key).sum(1)) * strength[:, None])[:, None]
        results.append((state * query[:, :, None]).sum(1) * q.shape[3] ** -0.5)
    return torch.stack(results)[None].to(q.dtype), state[None]


EXTRAS = {
    "flashinfer": BatchDecodeWithPagedKVCacheWrapper,
    "fla": None,
    "fla.ops.gated_delta_rule": chunk_gated_delta_rule,
}


def install_extras(monkeypatch):
    """Makes it seem that the optional libraries are installed."""
    for name, member in EXTRAS.items():
        module = types.ModuleType(name)
        module.__spec__ = ModuleSpec(name, None)
        vars(module).update({member.__name__: member} if member else {})
        monkeypatch.setitem(sys.modules, name, module)
