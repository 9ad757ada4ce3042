from dataclasses import replace

import pytest
import torch

from triptych.runners.backends.cpu.build import library_path
from triptych.runners.backends.cpu.kernels import NativeKernels
from triptych.runners.backends.cpu.library import FOLDER, usable_variants
from triptych.runners.backends.cpu.packing import Format
from triptych.runners.backends.interface import Activation, ModuleSlice, Norm, Projection
from triptych.runners.backends.torch.eager import EagerKernels
from triptych.runners.loading.quantized_weight import QuantFormat, QuantizedWeight

SHAPES = [(1, 1, 2), (1, 576, 960), (2, 33, 70), (5, 17, 18), (13, 100, 94), (131, 300, 202)]


def run(kernels, projection, x, add=None):
    outputs = projection.weight.shape[0] // (2 if projection.activation.is_gated else 1)
    out = torch.full((len(x) + 1, outputs), 7.0)
    if add is not None:
        out[:-1] = add[:, :outputs]
    program = kernels.program()
    program.linear(x, kernels.pack(projection), out, None if add is None else out)
    program.run(len(x))
    assert (out[-1] == 7).all(), "wrote past the last row"
    return out[:-1]


def problem(rows, inputs, outputs, activation=Activation.NONE, dtype=torch.float32):
    torch.manual_seed(rows)
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    norms = [
        None,
        Norm(torch.randn(inputs), 1e-5, torch.randn(inputs)),
        Norm(torch.randn(inputs), 1e-5),
    ]
    bias = torch.randn(outputs) if rows % 2 else None
    add = torch.randn(rows, outputs) if rows != 2 else None
    return (
        Projection(weight, bias, norms[activation % 3], activation),
        torch.randn(rows, inputs),
        add,
    )


def test_the_native_kernels_were_built():
    assert "portable" in usable_variants()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", Activation)
def test_matches_torch(open_native, activation, dtype):
    for shape in SHAPES:
        case = problem(*shape, activation, dtype)
        expected = run(EagerKernels(1), *case)
        torch.testing.assert_close(run(open_native(), *case), expected, atol=3e-5, rtol=3e-5)


@pytest.mark.parametrize("activation", list(Activation)[1:])
def test_activations_hold_far_from_zero(open_native, activation):
    x = torch.tensor([[-1e4], [-200.0], [-20.0], [0.0], [20.0], [200.0], [1e4]])
    projection = Projection(torch.ones(2, 1), activation=activation)
    expected = run(EagerKernels(1), projection, x)
    torch.testing.assert_close(run(open_native(), projection, x), expected)
    rough = run(open_native("bfloat16"), projection, x)
    torch.testing.assert_close(rough, expected, atol=1e-4, rtol=0.01)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int16", "int8", "int4"])
def test_a_row_has_the_same_bits_in_any_batch(open_native, precision):
    projection, x, _ = problem(40, 300, 202, Activation.SWIGLU, torch.bfloat16)
    whole = run(open_native(precision), projection, x)
    for rows in (1, 2, 3, 7, 13, 17, 33):
        part = run(open_native(precision, threads=1), projection, x[5 : 5 + rows])
        assert torch.equal(part, whole[5 : 5 + rows])


@pytest.mark.parametrize("activation", [Activation.GELU_TANH, Activation.SWIGLU])
@pytest.mark.parametrize(("rows", "width"), [(5, 64), (32, 96), (75, 96), (75, 80)])
def test_discarding_an_inner_buffer_changes_no_bit(open_native, activation, rows, width):
    kernels = open_native("bfloat16")
    up, x, _ = problem(rows, 50, width * (1 + (activation is Activation.SWIGLU)), activation)
    down = Projection(torch.randn(50, width))
    inner, out, program = torch.zeros(rows + 1, width), torch.zeros(rows, 50), kernels.program()
    program.linear(x, kernels.pack(up), inner)
    program.linear(inner, kernels.pack(down), out)
    program.discard(inner)
    program.run(rows)
    assert torch.equal(out, run(kernels, down, run(kernels, up, x)))
    assert not inner[-1].any(), "wrote past the last row"


@pytest.mark.skipif("amx" not in usable_variants(), reason="needs AMX")
def test_int8_has_the_same_bits_on_tiles_as_on_vectors():
    both = [NativeKernels(v, library_path(FOLDER, v), 2, "int8") for v in ("amx", "avx512-vnni")]
    for shape in SHAPES:
        assert torch.equal(*(run(kernels, *problem(*shape)) for kernels in both))


def test_weights_are_narrowed_only_without_loss(open_native):
    kernels, weight = open_native(), torch.randn(8, 8)
    assert kernels.pack(Projection(weight)).format is Format.FLOAT32
    assert kernels.pack(Projection(weight.bfloat16().float())).format is Format.WIDENED_BFLOAT16


def test_wrong_shapes_never_reach_the_library(open_native):
    kernels = open_native()
    program, weight = kernels.program(), kernels.pack(Projection(torch.ones(4, 8)))
    with pytest.raises(ValueError, match="width of 8"):
        program.linear(torch.ones(2, 9), weight, torch.ones(2, 4))
    program.linear(torch.ones(2, 8), weight, torch.ones(2, 4))
    with pytest.raises(ValueError, match="3 rows"):
        program.run(3)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("bfloat16", 0.006), ("int8", 0.025), ("int4", 0.15)]
)
@pytest.mark.parametrize("activation", Activation)
def test_narrow_precisions_stay_close_to_torch(open_native, activation, precision, tolerance):
    for shape in SHAPES[1:]:
        case = problem(*shape, activation)
        expected = run(EagerKernels(1), *case)
        error = (run(open_native(precision), *case) - expected).norm() / expected.norm()
        assert 1e-5 < error < tolerance


@pytest.mark.parametrize("activation", Activation)
def test_int16_keeps_four_digits(open_native, activation):
    for shape in SHAPES:
        case = problem(*shape, activation)
        expected = run(EagerKernels(1), *case)
        assert (run(open_native("int16"), *case) - expected).norm() < 2e-4 * expected.norm()


def test_int16_is_finer_than_bfloat16_beside_a_massive_activation(open_native):
    torch.manual_seed(0)
    x = torch.randn(50, 1024)
    weight = torch.randn(50, 1024)
    x[:, 7] = 1000
    weight[:, 7] = 0
    exact = x @ weight.T
    in_bfloat16 = x.bfloat16().float() @ weight.bfloat16().float().T
    error = run(open_native("int16"), Projection(weight), x) - exact
    assert error.norm() < (in_bfloat16 - exact).norm()


def unrotated(x):
    """The inputs that csrc/bytes.h rotates into these."""
    hadamard = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(64)] for i in range(64)])
    signs = torch.tensor([(-1.0) ** (0x9E3779B97F4A7C15 >> bit & 1) for bit in range(64)])
    return (x.view(len(x), -1, 64) @ hadamard * signs / 8).flatten(1)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("int16", 5e-4), ("int8", 0.04), ("int4", 0.1)]
)
def test_integer_sums_never_overflow(open_native, precision, tolerance):
    """Rows that equal the weights, or their negation, make the largest sums that there can be."""
    torch.manual_seed(0)
    dense = torch.cat([torch.ones(1, 128), torch.randn(50, 128), torch.randn(50, 128).sign()])
    sparse = [dense * (torch.rand_like(dense) < share) for share in (0.03, 0.1, 0.3)]
    runs = torch.ones(128, 128).tril()
    weight = torch.cat([dense, *sparse, runs, -runs])
    if precision != "int16":
        weight = unrotated(weight)
    x, lengths = torch.cat([weight, -weight]), weight.norm(dim=1)
    error = run(open_native(precision), Projection(weight), x) - x @ weight.T
    assert (error.abs() <= tolerance * torch.outer(lengths.repeat(2), lengths)).all()


def test_one_large_input_does_not_coarsen_the_rest_of_its_group(open_native):
    """Such inputs meet small weights. Unrotated, the rest would be off by 9% with 8-bit steps."""
    torch.manual_seed(0)
    x, weight = torch.randn(50, 64), torch.randn(50, 64)
    x[:, 7], weight[:, 7] = 40, 0
    error = run(open_native("int8"), Projection(weight), x) - x @ weight.T
    assert error.norm() < 0.08 * (x @ weight.T).norm()


def test_int4_is_closer_than_uniform_steps_of_the_same_size(open_native):
    torch.manual_seed(0)
    weight, x = torch.randn(256, 256), torch.randn(64, 256)
    blocks = weight.view(-1, 32)
    step = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    uniform = ((blocks / step).round().clamp(-8, 7) * step).view_as(weight)
    error = run(open_native("int4"), Projection(weight), x) - x @ weight.T
    assert error.norm() < 0.9 * (x @ (uniform - weight).T).norm()


def packed_weight(quant_format, inputs, grouping):
    """Has groups of so many inputs, or if that is negative, the same groups in a random order."""
    groups = torch.arange(inputs) // abs(grouping)
    if grouping < 0:
        groups = groups[torch.randperm(inputs)]
    tables = (70, int(groups.max()) + 1)
    if quant_format is QuantFormat.FP8:
        values = (torch.randn(70, inputs) * 100).clamp(-448, 448) * torch.rand(70, inputs) ** 4
        values /= 2 ** torch.randint(12, (70, 1))  # As under one scale for a whole tensor.
        codes = values.to(torch.float8_e4m3fn).view(torch.uint8)
        zeros = torch.zeros(tables)
    else:
        levels = 16 if quant_format is QuantFormat.INT4 else 256
        codes = torch.randint(levels, (70, inputs), dtype=torch.uint8)
        zeros = torch.randint(levels + 1, tables)
    return QuantizedWeight.of(quant_format, codes, torch.randn(tables) / 100, zeros, groups)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-5), ("int16", 3e-4), ("bfloat16", 0.008)]
)
@pytest.mark.parametrize("quant_format", QuantFormat)
def test_a_packed_checkpoint_matches_torch_and_has_the_same_bits_in_any_batch(
    open_native, quant_format, precision, tolerance
):
    torch.manual_seed(0)
    if precision == "int16" and quant_format is QuantFormat.FP8:
        tolerance = 1e-3  # These weights have many numbers below 1, which are rounded to eighths.
    for inputs, grouping in [(83, -17), (200, 32), (640, -128), (680, 128), (300, 300)]:
        for activation in (Activation.NONE, Activation.SWIGLU):
            weight = packed_weight(quant_format, inputs, grouping)
            projection = Projection(weight, activation=activation)
            x = torch.randn(40, inputs)
            whole = run(open_native(precision), projection, x)
            expected = run(EagerKernels(1), projection, x)
            assert (whole - expected).norm() < tolerance * expected.norm()
            errors = (whole - expected).norm(dim=0)
            assert (errors <= 10 * tolerance * expected.norm(dim=0) + 1e-12).all()
            for rows in (1, 4, 17):
                part = run(open_native(precision, threads=1), projection, x[:rows])
                assert torch.equal(part, whole[:rows])


@pytest.mark.parametrize("activation", [Activation.NONE, Activation.SWIGLU])
def test_each_row_gets_its_own_adapter(open_native, activation):
    projection, x, _ = problem(31, 70, 50, activation)
    parts = [ModuleSlice("a", range(20), range(70)), ModuleSlice("b", range(5, 35), range(10, 80))]
    a, b = (torch.randn(3, 70), torch.randn(20, 3)), (torch.randn(5, 90), torch.randn(40, 5))
    changes = torch.cat([a[1] @ a[0], (b[1] @ b[0])[5:35, 10:80]])
    only_b = torch.cat([torch.zeros(20, 70), changes[20:]])
    expected = torch.cat(
        [
            run(EagerKernels(1), replace(projection, weight=projection.weight + change), x[rows])
            for rows, change in ((slice(9), changes), (slice(9, 20), 0), (slice(20, 31), only_b))
        ]
    )
    for kernels in (open_native(), EagerKernels(1)):
        program, out = kernels.program(), torch.zeros_like(expected)
        program.linear(x, kernels.pack(replace(projection, parts=parts)), out)
        both, one = kernels.load_lora({"a": a, "b": b}), kernels.load_lora({"b": b})
        program.run(31, [(slice(0, 9), both), (slice(20, 31), one)])
        torch.testing.assert_close(out, expected, atol=2e-3, rtol=1e-3)
