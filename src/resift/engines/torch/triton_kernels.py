"""Triton kernels that do in one pass over memory what PyTorch does in several. They compute in fp32.

An input's rows may be strided, as the parts of a fused projection are. Its last dimension is contiguous.
"""
# mypy: disable-error-code="no-untyped-def, untyped-decorator, import-untyped"

import triton
import triton.language as tl


@triton.jit
def _load_tile(pointer, row_offsets, columns, mask):
    return tl.load(pointer + row_offsets[:, None] + columns[None, :], mask, other=0.0).to(tl.float32)


@triton.jit
def _standardize_rows(x, mask, size, eps, is_centered: tl.constexpr):
    """The rows divided by their standard deviation or root mean square, and the reciprocal of that."""
    if is_centered:
        x = tl.where(mask, x - tl.sum(x, 1)[:, None] / size, 0.0)
    scale = tl.rsqrt(tl.sum(x * x, 1) / size + eps)[:, None]
    return x * scale, scale


@triton.jit(do_not_specialize=["row_count"])
def normalize_rows(
    x_pointer, residual_pointer, weight_pointer, bias_pointer, output_pointer, row_count, token_stride, eps,
    size: tl.constexpr, head_count: tl.constexpr, is_centered: tl.constexpr,
    tile_rows: tl.constexpr, tile_columns: tl.constexpr,
):  # fmt: skip
    """LayerNorm or RMSNorm of x + residual. A token has `head_count` rows. A pointer may be None."""
    rows = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)
    columns = tl.arange(0, tile_columns)
    mask = (rows < row_count)[:, None] & (columns < size)[None, :]
    x = _load_tile(x_pointer, rows // head_count * token_stride + rows % head_count * size, columns, mask)
    if residual_pointer is not None:
        x += _load_tile(residual_pointer, rows * size, columns, mask)
    x, _ = _standardize_rows(x, mask, size, eps, is_centered)
    x *= tl.load(weight_pointer + columns, columns < size).to(tl.float32)[None, :]
    if bias_pointer is not None:
        x += tl.load(bias_pointer + columns, columns < size).to(tl.float32)[None, :]
    tl.store(output_pointer + rows[:, None] * size + columns[None, :], x, mask)


@triton.jit(do_not_specialize=["row_count"])
def compute_add_norm_gradients(
    x_pointer, residual_pointer, weight_pointer, gradient_pointer,
    x_gradient_pointer, residual_gradient_pointer, sums_pointer, row_count, eps,
    size: tl.constexpr, tile_count: tl.constexpr, tile_rows: tl.constexpr, tile_columns: tl.constexpr,
):  # fmt: skip
    """For LayerNorm(x + residual). `sums` gets each program's part of the weight and bias gradients."""
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, tile_columns)
    weight = tl.load(weight_pointer + columns, columns < size, other=0.0).to(tl.float32)[None, :]
    weight_sums = tl.zeros((tile_rows, tile_columns), tl.float32)
    bias_sums = tl.zeros((tile_rows, tile_columns), tl.float32)
    for tile in range(tile_count):
        rows = (program * tile_count + tile) * tile_rows + tl.arange(0, tile_rows)
        mask = (rows < row_count)[:, None] & (columns < size)[None, :]
        x = _load_tile(x_pointer, rows * size, columns, mask)
        x += _load_tile(residual_pointer, rows * size, columns, mask)
        x, scale = _standardize_rows(x, mask, size, eps, True)
        gradient = _load_tile(gradient_pointer, rows * size, columns, mask)
        weight_sums += gradient * x
        bias_sums += gradient
        gradient *= weight
        gradient -= (x * tl.sum(gradient * x, 1)[:, None] + tl.sum(gradient, 1)[:, None]) / size
        offsets = rows[:, None] * size + columns[None, :]
        tl.store(x_gradient_pointer + offsets, gradient * scale, mask)
        tl.store(residual_gradient_pointer + offsets, gradient * scale, mask)
    tl.store(sums_pointer + 2 * program * size + columns, tl.sum(weight_sums, 0), columns < size)
    tl.store(sums_pointer + (2 * program + 1) * size + columns, tl.sum(bias_sums, 0), columns < size)


@triton.jit
def apply_gate(
    gate_pointer, x_pointer, output_pointer, gate_stride, x_stride,
    size: tl.constexpr, is_gelu: tl.constexpr, tile_columns: tl.constexpr,
):  # fmt: skip
    """GELU or SiLU of `gate`, times x."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)
    mask = columns < size
    gate = tl.load(gate_pointer + row * gate_stride + columns, mask).to(tl.float32)
    x = tl.load(x_pointer + row * x_stride + columns, mask).to(tl.float32)
    factor = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476) if is_gelu else tl.sigmoid(gate)
    tl.store(output_pointer + row * size + columns, gate * factor * x, mask)


@triton.jit
def rotate_heads(
    x_pointer, table_pointer, positions_pointer, sources_pointer, output_pointer, token_stride,
    head_count: tl.constexpr, size: tl.constexpr, tile_rows: tl.constexpr, tile_columns: tl.constexpr,
):  # fmt: skip
    """The rotary embedding of token i, which reads row `sources[i]` of x, or row i if that is None."""
    token = tl.program_id(0).to(tl.int64)
    source = token if sources_pointer is None else tl.load(sources_pointer + token).to(tl.int64)
    heads = tl.arange(0, tile_rows)
    columns = tl.arange(0, tile_columns)
    half: tl.constexpr = size // 2
    mask = (heads < head_count)[:, None] & (columns < half)[None, :]
    table = table_pointer + tl.load(positions_pointer + token).to(tl.int64) * 2 * size
    cos = tl.load(table + columns, columns < half).to(tl.float32)[None, :]
    sin = tl.load(table + size + half + columns, columns < half).to(tl.float32)[None, :]
    first = _load_tile(x_pointer, source * token_stride + heads * size, columns, mask)
    second = _load_tile(x_pointer + half, source * token_stride + heads * size, columns, mask)
    output = output_pointer + (token * head_count + heads)[:, None] * size + columns[None, :]
    tl.store(output, first * cos - second * sin, mask)
    tl.store(output + half, second * cos + first * sin, mask)
