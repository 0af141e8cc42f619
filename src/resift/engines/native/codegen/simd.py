"""A tracing DSL: Python functions emit LLVM IR on SIMD vectors.

A Python loop unrolls, and `Builder.loop` emits a run-time loop. Memory is addressed in 4-byte words.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, cast

from llvmlite import ir

from resift.engines.native.codegen.targets import Target

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F32 = ir.FloatType()
POINTER = ir.PointerType()

FloatType = Literal["float32", "float16", "bfloat16"]

type Index = Value | int
type Operand = Value | float


def _make_operator(float_opcode: str, int_opcode: str) -> Callable[[Value, Operand], Value]:
    def apply_operator(left: Value, right: Operand) -> Value:
        emitter = left.builder.ir
        operands = left.ir, left.coerce(right).ir
        if left.is_float:
            return Value(left.builder, getattr(emitter, float_opcode)(*operands, flags=["contract"]))
        return Value(left.builder, getattr(emitter, int_opcode)(*operands))

    return apply_operator


class Value:
    """An int64 scalar, a vector of float32 or int32, or the result of a comparison."""

    def __init__(self, builder: Builder, ir_value: Any) -> None:
        self.builder = builder
        self.ir = ir_value
        self.is_float = ir_value.type == builder.float_vector

    __add__ = __radd__ = _make_operator("fadd", "add")
    __mul__ = __rmul__ = _make_operator("fmul", "mul")
    __sub__ = _make_operator("fsub", "sub")
    __truediv__ = _make_operator("fdiv", "")
    __floordiv__ = _make_operator("", "udiv")
    __mod__ = _make_operator("", "urem")
    __lshift__ = _make_operator("", "shl")
    __and__ = _make_operator("", "and_")
    __or__ = _make_operator("", "or_")
    __xor__ = _make_operator("", "xor")

    def coerce(self, other: Operand) -> Value:
        """A number as a constant of this value's type."""
        if isinstance(other, Value):
            return other
        return Value(self.builder, ir.Constant(self.ir.type, float(other) if self.is_float else other))

    def __lt__(self, other: Operand) -> Value:
        compare = self.builder.ir.fcmp_ordered if self.is_float else self.builder.ir.icmp_signed
        return Value(self.builder, compare("<", self.ir, self.coerce(other).ir))

    def __gt__(self, other: Operand) -> Value:
        return self.coerce(other) < self

    def where(self, condition: Value, otherwise: Operand) -> Value:
        return Value(self.builder, self.builder.ir.select(condition.ir, self.ir, self.coerce(otherwise).ir))

    def maximum(self, other: Operand) -> Value:
        """NaN if `self` is NaN. A NaN in `other` is ignored."""
        return self.coerce(other).where(self < other, self)

    def minimum(self, other: Operand) -> Value:
        """NaN if `self` is NaN. A NaN in `other` is ignored."""
        return self.coerce(other).where(self > other, self)

    def max_magnitude(self, other: Value) -> Value:
        """max(self, |other|) for `self` >= 0. It compares the bits as integers, so every NaN propagates."""
        return self.bitcast().maximum(other.bitcast() & 0x7FFFFFFF).bitcast()

    def sqrt(self) -> Value:
        return self.builder.call(f"llvm.sqrt.v{self.builder.lane_count}f32", self.ir.type, self.ir)

    def reciprocal(self) -> Value:
        return self.coerce(1) / self

    def to_float(self) -> Value:
        """From an int32 vector, or from an index, which is repeated in every lane."""
        vector = self.splat() if self.ir.type == I64 else self
        return Value(self.builder, self.builder.ir.sitofp(vector.ir, self.builder.float_vector))

    def bitcast(self) -> Value:
        """A float32 vector's bits as int32, or the reverse."""
        builder = self.builder
        vector_type = builder.int_vector if self.is_float else builder.float_vector
        return Value(builder, builder.ir.bitcast(self.ir, vector_type))

    def splat(self) -> Value:
        """An index as an int32 vector."""
        return self.builder.repeat_scalar(self.builder.ir.trunc(self.ir, I32))

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all lanes. Every lane gets the result."""
        builder, total = self.builder, self
        for level in range(builder.lane_count.bit_length() - 1):
            partners = builder.int_vector([lane ^ (1 << level) for lane in range(builder.lane_count)])
            total = combine(total, Value(builder, builder.ir.shuffle_vector(total.ir, total.ir, partners)))
        return total


class Variable:
    """A value that a run-time loop updates. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        self._type = initial.ir.type
        with self._builder.ir.goto_entry_block():
            self._slot = self._builder.ir.alloca(self._type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.ir.load(self._slot, typ=self._type))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.ir.store(value.ir, self._slot)


class Pointer:
    """`pointer[index]` is the float32 vector that starts `index` words after the address."""

    def __init__(self, builder: Builder, ir_value: Any) -> None:
        self.builder = builder
        self.ir = ir_value

    def __add__(self, index: Index) -> Pointer:
        offset = self.builder.to_index(index).ir
        return Pointer(self.builder, self.builder.ir.gep(self.ir, [offset], source_etype=I32))

    def __getitem__(self, index: Index) -> Value:
        return Value(self.builder, self._load(index, self.builder.float_vector))

    def __setitem__(self, index: Index, value: Value) -> None:
        self.builder.ir.store(value.ir, (self + index).ir, align=4)

    def broadcast(self, index: Index) -> Value:
        return self.builder.repeat_scalar(self._load(index, F32))

    def broadcast_element(self, index: Value, float_type: FloatType) -> Value:
        """As float32. `index` counts elements of `float_type`."""
        if float_type == "float32":
            return self.broadcast(index)
        emitter = self.builder.ir
        bits = emitter.load(emitter.gep(self.ir, [index.ir], source_etype=I16), typ=I16, align=2)
        if float_type == "float16":
            return self.builder.repeat_scalar(emitter.fpext(emitter.bitcast(bits, ir.HalfType()), F32))
        return self.builder.repeat_scalar(emitter.bitcast(emitter.shl(emitter.zext(bits, I32), I32(16)), F32))

    def load_int32(self, index: Index) -> Value:
        return Value(self.builder, self.builder.ir.sext(self._load(index, I32), I64))

    def load_int64(self, index: Index) -> Value:
        """`index` counts 8-byte elements."""
        return Value(self.builder, self._load(index * 2, I64))

    def increment_atomically(self, index: int) -> Value:
        """Of the int64 element `index`. Return its value before."""
        return Value(
            self.builder, self.builder.ir.atomic_rmw("add", (self + 2 * index).ir, I64(1), "acq_rel")
        )

    def store_scalar(self, index: Index, value: Value) -> None:
        """Store the first lane."""
        self.builder.ir.store(self.builder.ir.extract_element(value.ir, I32(0)), (self + index).ir, align=4)

    def store_int16(self, index: Index, value: Value) -> None:
        """Store the low half of each lane, which takes half as many words as a vector."""
        halves = self.builder.ir.trunc(value.ir, ir.VectorType(I16, self.builder.lane_count))
        self.builder.ir.store(halves, (self + index).ir, align=4)

    def _load(self, index: Index, value_type: Any) -> Any:
        return self.builder.ir.load((self + index).ir, typ=value_type, align=4)


class Builder:
    """Emits the body of one function."""

    def __init__(self, target: Target, function: Any) -> None:
        self.target = target
        self.lane_count = target.lane_count
        self.tile_size = target.tile_size
        self.columns = range(0, target.tile_size, target.lane_count)
        """The first lane of each vector of a tile."""
        self.float_vector = ir.VectorType(F32, self.lane_count)
        self.int_vector = ir.VectorType(I32, self.lane_count)
        self.ir = ir.IRBuilder(function.append_basic_block())

    @contextmanager
    def loop(self, stop: Index, step: int = 1, start: Index = 0) -> Iterator[Value]:
        """`for index in range(start, stop, step)`."""
        index = Variable(self.to_index(start))
        with self.loop_while(lambda: index.value < stop):
            yield index.value
            index.value += step

    @contextmanager
    def loop_while(self, emit_condition: Callable[[], Value]) -> Iterator[None]:
        header, body, successor = (self.ir.append_basic_block() for _ in range(3))
        self.ir.branch(header)
        self.ir.position_at_end(header)
        self.ir.cbranch(emit_condition().ir, body, successor)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(header)
        self.ir.position_at_end(successor)

    def branch_if(self, condition: Value) -> AbstractContextManager[object]:
        return cast(AbstractContextManager[object], self.ir.if_then(condition.ir))

    def allocate_stack(self, word_count: int) -> Pointer:
        with self.ir.goto_entry_block():
            words = self.ir.alloca(I32, word_count)
        words.align = 64
        words.type = POINTER  # llvmlite gives it a typed pointer.
        return Pointer(self, words)

    def transpose_vectors(self, vectors: list[Value]) -> list[Value]:
        """Of `lane_count` vectors. Each round swaps one bit between the lane and the vector index."""
        count = self.lane_count
        for bit in (1 << level for level in range(count.bit_length() - 1)):
            masks = [
                [lane ^ bit | count if lane & bit else lane for lane in range(count)],
                [lane | count if lane & bit else lane ^ bit for lane in range(count)],
            ]
            vectors = [
                Value(
                    self,
                    self.ir.shuffle_vector(
                        vectors[index & ~bit].ir,
                        vectors[index | bit].ir,
                        self.int_vector(masks[bool(index & bit)]),
                    ),
                )
                for index in range(count)
            ]
        return vectors

    def to_index(self, index: Index) -> Value:
        return index if isinstance(index, Value) else Value(self, I64(index))

    def to_pointer(self, address: Value) -> Pointer:
        return Pointer(self, self.ir.inttoptr(address.ir, POINTER))

    def constant(self, number: float) -> Value:
        return Value(self, self.float_vector(float(number)))

    def make_variables(self, number: float) -> list[Variable]:
        """One float32 variable for each vector of a tile."""
        return [Variable(self.constant(number)) for _ in self.columns]

    def get_lane_indices(self, first: Index) -> Value:
        return Value(self, self.int_vector(list(range(self.lane_count)))) + self.to_index(first).splat()

    def repeat_scalar(self, scalar: Any) -> Value:
        undefined = ir.VectorType(scalar.type, self.lane_count)(ir.Undefined)
        vector = self.ir.insert_element(undefined, scalar, I32(0))
        return Value(self, self.ir.shuffle_vector(vector, undefined, self.int_vector(0)))

    def call(self, name: str, result_type: Any, *arguments: Any) -> Value:
        """Call an LLVM intrinsic."""
        signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = self.ir.module.globals.get(name) or ir.Function(self.ir.module, signature, name)
        return Value(self, self.ir.call(function, arguments))

    def view_as(self, vector: Value, bit_count: Literal[8, 16, 32]) -> Any:
        """The vector's bits as integers of that size."""
        return self.ir.bitcast(
            vector.ir, ir.VectorType(ir.IntType(bit_count), self.lane_count * 32 // bit_count)
        )
