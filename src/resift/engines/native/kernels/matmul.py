"""The register-blocked matrix product that linear layers and attention share."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Literal

from resift.engines.native.codegen.dot_products import accumulate_int8, accumulate_int16, sum_int16_pairs
from resift.engines.native.codegen.simd import Builder, Index, Value, Variable
from resift.engines.native.kernels.functions import ROUNDING_BIAS

DataType = Literal["int8", "int16", "fp32"]

VALUES_PER_WORD: dict[DataType, int] = {"int8": 4, "int16": 2, "fp32": 1}

type Loader = Callable[[Value, int], Value]


def pack_word(parts: Sequence[Value], signed: bool = True) -> Value:
    """Round two or four float vectors, and pack them into one of int16 pairs or int8 quadruples.

    Each part must fit the signed type. Unless `signed`, 128 is added to each byte.
    """
    shifts = range(0, 32, 32 // len(parts))
    sign_bits = sum(1 << (shift + shifts.step - 1) for shift in shifts)
    bias_bits = 0x4B400000  # Of ROUNDING_BIAS.
    word = parts[0].bitcast().coerce(wrap_int32(sign_bits - sum(bias_bits << shift for shift in shifts)))
    for part, shift in zip(parts, shifts, strict=True):
        word += (part + ROUNDING_BIAS).bitcast() << shift
    return word ^ wrap_int32(sign_bits) if signed else word


def multiply_block(
    builder: Builder,
    data_type: DataType,
    initial: Sequence[Value],
    words: tuple[Index, Index],
    load_vector: Loader,
    load_scalar: Loader,
    unroll_count: int = 1,
) -> list[list[Value]]:
    """[rows][columns]: the sum over words of `load_vector(word, column) * load_scalar(word, row)`.

    The other arguments are those of `multiply_operands`.
    """

    def load_operands(word: Value) -> Iterator[tuple[Value, Value]]:
        vectors = [load_vector(word, column) for column in builder.columns]
        for row in range(len(initial)):
            scalar = load_scalar(word, row)
            yield from ((vector, scalar) for vector in vectors)

    return multiply_operands(builder, data_type, initial, words, load_operands, unroll_count)


def multiply_operands(
    builder: Builder,
    data_type: DataType,
    initial: Sequence[Value],
    words: tuple[Index, Index],
    load_operands: Callable[[Value], Iterator[tuple[Value, Value]]],
    unroll_count: int = 1,
) -> list[list[Value]]:
    """[rows][columns]: sums of products. `load_operands(word)` yields a pair for each, row by row.

    `initial` has the bits of each row's first accumulator value. `words` is a start and a stop, whose
    distance must be a multiple of `unroll_count`. The caller keeps integer sums within their accumulators.
    The sums are float32, except that int8 sums of 16 bits are widened only to int32.
    """
    totals = [
        [Variable(value if data_type == "fp32" else value.bitcast()) for _ in builder.columns]
        for value in initial
    ]
    with builder.loop(words[1], unroll_count, start=words[0]) as first_word:
        for word in (first_word + offset for offset in range(unroll_count)):
            for total, operands in zip(chain(*totals), load_operands(word), strict=True):
                total.value = _accumulate(data_type, total.value, *operands)
    return [[_convert_total(data_type, total.value) for total in row_totals] for row_totals in totals]


class BlockSum:
    """Adds up the results of `multiply_block` over several chunks of words."""

    def __init__(self, builder: Builder, data_type: DataType, row_count: int) -> None:
        zero = builder.constant(0).bitcast() if _has_short_sums(builder, data_type) else builder.constant(0)
        self._rows = [[Variable(zero) for _ in builder.columns] for _ in range(row_count)]

    def add_block(self, block: list[list[Value]]) -> None:
        for total, value in zip(chain(*self._rows), chain(*block), strict=True):
            total.value += value

    def get_total(self, row: int, vector: int) -> Value:
        """In float32."""
        total = self._rows[row][vector].value
        return total if total.is_float else total.to_float()


def _has_short_sums(builder: Builder, data_type: DataType) -> bool:
    """Each is under 2**16, so an int32 holds the sum of 2**15 chunks."""
    return data_type == "int8" and builder.target.accumulates_int16


def _accumulate(data_type: DataType, total: Value, vector: Value, scalar: Value) -> Value:
    if data_type == "fp32":
        return total + vector * scalar
    return (accumulate_int8 if data_type == "int8" else accumulate_int16)(total, vector, scalar)


def _convert_total(data_type: DataType, total: Value) -> Value:
    if _has_short_sums(total.builder, data_type):
        return sum_int16_pairs(total)
    return total if data_type == "fp32" else total.to_float()


def wrap_int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31
