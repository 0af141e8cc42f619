"""Integer dot products within each 32-bit lane: the only instructions that are particular to a target."""

import functools
from typing import Any

from llvmlite import ir

from resift.engines.native.codegen.simd import I16, I32, Builder, Value


def accumulate_int8(total: Value, activations: Value, weights: Value) -> Value:
    """Add each lane's four int8 products to `total`. Activations include the target's zero point.

    If the target `accumulates_int16`, a lane of `total` is two int16 sums that wrap on overflow: one of the
    first two products, and one of the last two. `sum_int16_pairs` adds them.
    """
    builder = total.builder
    target = builder.target
    operands = builder.view_as(activations, 8), builder.view_as(weights, 8)
    if target.accumulates_int16:
        halves_type = ir.VectorType(I16, 2 * builder.lane_count)
        if target.portable:
            sums = _sum_products(builder, *operands, 2, unsigned=True)
            halves = builder.ir.trunc(sums.maximum(-(2**15)).minimum(2**15 - 1).ir, halves_type)
        else:
            halves = builder.call("llvm.x86.avx2.pmadd.ub.sw", halves_type, *operands).ir
        return Value(builder, builder.view_as(Value(builder, halves) + _to_halves(total), 32))
    if target.portable:
        return total + _sum_products(builder, *operands, 4, unsigned=bool(target.zero_point))
    if target.int8_instruction == "sdot":
        return builder.call("llvm.aarch64.neon.sdot.v4i32.v16i8", builder.int_vector, total.ir, *operands)
    name = f"llvm.x86.avx512.vpdpbusd.{32 * builder.lane_count}"
    return builder.call(name, builder.int_vector, total.ir, *operands)


def sum_int16_pairs(pairs: Value) -> Value:
    return accumulate_int16(pairs.coerce(0), pairs, pairs.coerce(0x10001))


def accumulate_int16(total: Value, left: Value, right: Value) -> Value:
    """Add each lane's two int16 products to the int32 `total`."""
    builder = total.builder
    target = builder.target
    operands = builder.view_as(left, 16), builder.view_as(right, 16)
    if target.portable or target.int8_instruction == "sdot":
        return total + _sum_products(builder, *operands, 2)
    if target.int8_instruction == "pmaddubsw":
        return total + builder.call("llvm.x86.avx2.pmadd.wd", builder.int_vector, *operands)
    name = f"llvm.x86.avx512.vpdpwssd.{32 * builder.lane_count}"
    return builder.call(name, builder.int_vector, total.ir, *operands)


def _to_halves(vector: Value) -> Value:
    return Value(vector.builder, vector.builder.view_as(vector, 16))


def _sum_products(builder: Builder, left: Any, right: Any, group_size: int, unsigned: bool = False) -> Value:
    """In generic IR: the int32 sum of each `group_size` adjacent products. Only `left` may be unsigned."""
    emitter = builder.ir
    count = left.type.count
    wide_type = ir.VectorType(I32, count)
    extend = emitter.zext if unsigned else emitter.sext
    products = emitter.mul(extend(left, wide_type), emitter.sext(right, wide_type))
    mask_type = ir.VectorType(I32, count // group_size)
    terms = [
        emitter.shuffle_vector(products, products, mask_type(list(range(offset, count, group_size))))
        for offset in range(group_size)
    ]
    return Value(builder, functools.reduce(emitter.add, terms))
