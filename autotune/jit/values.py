"""Run-time integers, pointers and vectors. Operating on one appends an instruction to its function.

Instructions are written as text, which is several times quicker than building `llvmlite.ir` objects.
Only numbers and names made here ever reach that text.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from autotune.core.dtypes import INT32, INT64, DType
from autotune.core.extents import FREE_MARK

if TYPE_CHECKING:
    from autotune.jit.function import Function

Index: TypeAlias = "Int | int"

_INTEGER_INSTRUCTIONS = {"add": "add", "sub": "sub", "mul": "mul"}
_COMPARISONS = {"float": "fcmp o", "signed": "icmp s", "unsigned": "icmp u"}


def operand(value: Index) -> str:
    return value.name if isinstance(value, Int) else str(operator.index(value))


def llvm_type(element: DType) -> str:
    if element.kind == "float":
        return {4: "float", 8: "double"}[element.bytes]
    return f"i{8 * element.bytes}"


def literal(value: float, element: DType) -> str:
    if element.kind != "float":
        if value != int(value):
            raise ValueError(f"{value} is no {element}")
        return str(int(value))
    with np.errstate(over="ignore"):
        rounded = float(element.numpy.type(value))
    return "0x" + struct.pack(">d", rounded).hex().upper()


def intrinsic_suffix(lanes: int, element: DType) -> str:
    return f"v{lanes}{'f' if element.kind == 'float' else 'i'}{8 * element.bytes}"


def equal(first: Index, second: int) -> Condition | bool:
    return first.equals(second) if isinstance(first, Int) else first == second


def choose(condition: Condition | bool, yes: Index, no: Index) -> Index:
    if isinstance(condition, bool):
        return yes if condition else no
    return Int(condition.fn, condition.fn.value(f"select i1 {condition.name}, i64 {operand(yes)}, i64 {operand(no)}"))


@dataclass(frozen=True, eq=False)
class Condition:
    fn: Function
    name: str

    def __bool__(self) -> bool:
        raise TypeError("this condition is known only at run time: use Function.when")

    def __invert__(self) -> Condition:
        return Condition(self.fn, self.fn.value(f"xor i1 {self.name}, true"))


@dataclass(frozen=True, eq=False)
class Int:
    """A 64-bit integer. Division and remainder are for values that are not negative."""

    fn: Function
    name: str

    def __repr__(self) -> str:
        return FREE_MARK

    def _apply(self, op: str, a: Index, b: Index) -> Int:
        return Int(self.fn, self.fn.value(f"{op} i64 {operand(a)}, {operand(b)}"))

    def _compare(self, op: str, other: Index) -> Condition:
        return Condition(self.fn, self.fn.value(f"icmp {op} i64 {self.name}, {operand(other)}"))

    def __add__(self, other: Index) -> Int:
        return self if other == 0 else self._apply("add nsw", self, other)

    def __mul__(self, other: Index) -> Int:
        return self if other == 1 else self._apply("mul nsw", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Index) -> Int:
        return self._apply("sub nsw", self, other)

    def __rsub__(self, other: Index) -> Int:
        return self._apply("sub nsw", other, self)

    def __floordiv__(self, other: Index) -> Int:
        return self if other == 1 else self._apply("udiv", self, other)

    def __rfloordiv__(self, other: Index) -> Int:
        return self._apply("udiv", other, self)

    def __neg__(self) -> Int:
        return 0 - self

    def __and__(self, other: Index) -> Int:
        return self._apply("and", self, other)

    def extreme(self, function: str, other: Index) -> Int:
        """The "min" or the "max" of the two."""
        arguments = ("i64", self.name), ("i64", operand(other))
        return Int(self.fn, self.fn.external(f"llvm.s{function}.i64", "i64", *arguments))

    def __mod__(self, other: Index) -> Int:
        return self._apply("urem", self, other)

    def __or__(self, other: Index) -> Int:
        return self._apply("or", self, other)

    def __lt__(self, other: Index) -> Condition:
        return self._compare("slt", other)

    def __gt__(self, other: Index) -> Condition:
        return self._compare("sgt", other)

    def equals(self, other: Index) -> Condition:
        return self._compare("eq", other)


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of an `element`. Arithmetic counts elements; `word`, `pointer` and `words` count 64-bit words."""

    fn: Function
    name: str
    element: DType

    def __add__(self, count: Index) -> Pointer:
        if count == 0:
            return self
        address = self.fn.value(f"getelementptr {llvm_type(self.element)}, ptr {self.name}, i64 {operand(count)}")
        return Pointer(self.fn, address, self.element)

    def unless(self, condition: Condition | bool, other: Pointer) -> Pointer:
        """This address where `condition` fails, and the other one where it holds."""
        if isinstance(condition, bool):
            return other.to(self.element) if condition else self
        address = self.fn.value(f"select i1 {condition.name}, ptr {other.name}, ptr {self.name}")
        return Pointer(self.fn, address, self.element)

    def to(self, element: DType) -> Pointer:
        """The same address, holding another type."""
        return Pointer(self.fn, self.name, element)

    @property
    def _aligned(self) -> str:
        return f"align {self.element.bytes} {self.name}"

    def load(self, lanes: int, used: int | None = None) -> Vector:
        """A vector of `lanes`, of which only the first `used` are read. The rest are zero."""
        fn, element = self.fn, self.element
        kind = f"<{lanes} x {llvm_type(element)}>"
        if used is None or used == lanes:
            return Vector(fn, fn.value(f"load {kind}, ptr {self.name}, align {element.bytes}"), lanes, element)
        if fn.target.isa == "avx512" or (fn.target.isa == "avx2" and element.bytes >= INT32.bytes):
            name = f"llvm.masked.load.{intrinsic_suffix(lanes, element)}.p0"
            arguments = ("ptr", self._aligned), _mask(lanes, used), (kind, "zeroinitializer")
            return Vector(fn, fn.external(name, kind, *arguments), lanes, element)
        return self.load(used).shuffle([*range(used), *[used] * (lanes - used)], fn.splat(0, used, element))

    def store(self, value: Vector, used: int | None = None) -> None:
        """Write the first `used` lanes of `value`, and nothing past them."""
        if value.element != self.element:
            raise TypeError(f"a vector of {value.element} cannot be stored as {self.element}: convert it")
        if used is None or used == value.lanes:
            self.fn.line(f"store {value.kind} {value.name}, ptr {self.name}, align {self.element.bytes}")
        elif self.fn.target.isa == "avx512" and used > 1:  # with a mask of one lane, LLVM forgets to narrow the value
            name = f"llvm.masked.store.{intrinsic_suffix(value.lanes, self.element)}.p0"
            self.fn.external(name, "void", (value.kind, value.name), ("ptr", self._aligned), _mask(value.lanes, used))
        else:  # AVX2's masked store is microcoded on AMD
            self.store(value.shuffle(range(used)))

    def broadcast(self, lanes: int) -> Vector:
        return self.load(1).shuffle([0] * lanes)

    def gather(self, offsets: Sequence[Index], lanes: int) -> Vector:
        """The elements at `offsets`, then zeros up to `lanes`."""
        kind, result = llvm_type(self.element), self.fn.splat(0, lanes, self.element)
        for lane, offset in enumerate(offsets):
            scalar = self.fn.value(f"load {kind}, ptr {(self + offset).name}, align {self.element.bytes}")
            result = result.derive(f"insertelement {result.kind} {result.name}, {kind} {scalar}, i32 {lane}")
        return result

    def prefetch(self, locality: int) -> None:
        """Ask for this cache line: 3 for L1, 2 for L2. Any address is safe."""
        arguments = ("ptr", self.name), ("i32", "0"), ("i32", str(locality)), ("i32", "1")
        self.fn.external("llvm.prefetch.p0", "void", *arguments)

    def int32(self, index: Index = 0) -> Int:
        narrow = self.fn.value(f"load i32, ptr {(self.to(INT32) + index).name}, align 4")
        return Int(self.fn, self.fn.value(f"sext i32 {narrow} to i64"))

    def set_int32(self, index: Index, value: Index) -> None:
        narrow = self.fn.value(f"trunc i64 {operand(value)} to i32")
        self.fn.line(f"store i32 {narrow}, ptr {(self.to(INT32) + index).name}, align 4")

    def words(self, count: Index) -> Pointer:
        return self.to(INT64) + count

    def word(self, index: Index = 0) -> Int:
        return Int(self.fn, self.fn.value(f"load i64, ptr {self.words(index).name}, align 8"))

    def set_word(self, value: Index) -> None:
        self.fn.line(f"store i64 {operand(value)}, ptr {self.name}, align 8")

    def pointer(self, index: Index = 0) -> Pointer:
        """The address in a word, as one of the function's own element type."""
        return Pointer(self.fn, self.fn.value(f"load ptr, ptr {self.words(index).name}, align 8"), self.fn.element)

    def set_pointer(self, value: Pointer) -> None:
        self.fn.line(f"store ptr {value.name}, ptr {self.name}, align 8")

    def pointers(self, count: int) -> list[Pointer]:
        return [self.pointer(index) for index in range(count)]

    def atomic_word(self) -> Int:
        return Int(self.fn, self.fn.value(f"load atomic i64, ptr {self.name} acquire, align 8"))

    def atomic_add(self, amount: Index) -> Int:
        """Add to the word here, and give what it held before."""
        return Int(self.fn, self.fn.value(f"atomicrmw add ptr {self.name}, i64 {operand(amount)} acq_rel, align 8"))


def _mask(lanes: int, used: int) -> tuple[str, str]:
    return f"<{lanes} x i1>", "<" + ", ".join(f"i1 {int(lane < used)}" for lane in range(lanes)) + ">"


@dataclass(frozen=True, eq=False)
class Vector:
    """Lanes of one `element` type. A Python number beside one is spread over all lanes.

    Integers wrap, and have only addition, subtraction, multiplication, comparisons and shuffles.
    """

    fn: Function
    name: str
    lanes: int
    element: DType

    @property
    def kind(self) -> str:
        return f"<{self.lanes} x {llvm_type(self.element)}>"

    @property
    def _is_float(self) -> bool:
        return self.element.kind == "float"

    def derive(self, instruction: str) -> Vector:
        return Vector(self.fn, self.fn.value(instruction), self.lanes, self.element)

    def _spread(self, other: Vector | float) -> str:
        return (other if isinstance(other, Vector) else self.fn.splat(other, self.lanes, self.element)).name

    def _apply(self, op: str, a: Vector | float, b: Vector | float) -> Vector:
        instruction = f"f{op}" if self._is_float else _INTEGER_INSTRUCTIONS[op]
        return self.derive(f"{instruction} {self.kind} {self._spread(a)}, {self._spread(b)}")

    def _intrinsic(self, name: str, *others: Vector | float) -> Vector:
        arguments = [(self.kind, self._spread(value)) for value in (self, *others)]
        result = self.fn.external(f"llvm.{name}.{intrinsic_suffix(self.lanes, self.element)}", self.kind, *arguments)
        return Vector(self.fn, result, self.lanes, self.element)

    def __add__(self, other: Vector | float) -> Vector:
        return self._apply("add", self, other)

    def __mul__(self, other: Vector | float) -> Vector:
        return self._apply("mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Vector | float) -> Vector:
        return self._apply("sub", self, other)

    def __rsub__(self, other: float) -> Vector:
        return self._apply("sub", other, self)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self._apply("div", self, other)

    def __rtruediv__(self, other: float) -> Vector:
        return self._apply("div", other, self)

    def __neg__(self) -> Vector:
        return self.derive(f"fneg {self.kind} {self.name}")

    def __abs__(self) -> Vector:
        return self._intrinsic("fabs")

    def sqrt(self) -> Vector:
        return self._intrinsic("sqrt")

    def with_sign_of(self, other: Vector) -> Vector:
        return self._intrinsic("copysign", other)

    def times_plus(self, factor: Vector | float, addend: Vector | float) -> Vector:
        if not self._is_float:
            return self * factor + addend
        # `llvm.fma` would become a library call on a CPU without the instruction.
        return self._intrinsic("fmuladd", factor, addend)

    def _select(self, test: str, other: Vector | float, yes: Vector | float, no: Vector | float) -> Vector:
        mask = self.fn.value(f"{_COMPARISONS[self.element.kind]}{test} {self.kind} {self.name}, {self._spread(other)}")
        choices = f"{self.kind} {self._spread(yes)}, {self.kind} {self._spread(no)}"
        return self.derive(f"select <{self.lanes} x i1> {mask}, {choices}")

    def if_below(self, bound: Vector | float, yes: Vector | float, no: Vector | float) -> Vector:
        """`yes` in the lanes below `bound`, and `no` in the others, those with a NaN included."""
        return self._select("lt", bound, yes, no)

    def if_above(self, bound: Vector | float, yes: Vector | float, no: Vector | float) -> Vector:
        return self._select("gt", bound, yes, no)

    def if_at_most(self, bound: Vector | float, yes: Vector | float, no: Vector | float) -> Vector:
        return self._select("le", bound, yes, no)

    def if_equal(self, other: Vector | float, yes: Vector | float, no: Vector | float) -> Vector:
        """For floats."""
        return self._select("eq", other, yes, no)

    def converted(self, element: DType) -> Vector:
        """The same numbers in another type. A half counts as the unsigned integer of its bits."""
        old = self.element
        if llvm_type(old) == llvm_type(element):
            return Vector(self.fn, self.name, self.lanes, element)
        if self._is_float and element.kind == "float":
            instruction = "fpext" if element.bytes > old.bytes else "fptrunc"
        elif self._is_float:
            instruction = "fptosi"
        elif element.kind == "float":
            instruction = "sitofp" if old.kind == "signed" else "uitofp"
        elif element.bytes < old.bytes:
            instruction = "trunc"
        else:
            instruction = "sext" if old.kind == "signed" else "zext"
        return self._cast(instruction, element, self.lanes)

    def reinterpreted(self, element: DType) -> Vector:
        """The same bits as another type, and so perhaps as more lanes or fewer."""
        return self._cast("bitcast", element, self.lanes * self.element.bytes // element.bytes)

    def _cast(self, instruction: str, element: DType, lanes: int) -> Vector:
        name = self.fn.value(f"{instruction} {self.kind} {self.name} to <{lanes} x {llvm_type(element)}>")
        return Vector(self.fn, name, lanes, element)

    def as_index(self) -> Int:
        """The first lane, which must be finite, without its fraction."""
        whole = self.converted(INT64)
        return Int(self.fn, self.fn.value(f"extractelement {whole.kind} {whole.name}, i32 0"))

    @property
    def _clamps_by_selecting(self) -> bool:
        return self.fn.target.is_x86 or not self._is_float

    def at_least(self, bound: Vector | float) -> Vector:
        """A NaN here stays one. A NaN in `bound` is ignored on x86, and is the result elsewhere."""
        return self.if_below(bound, bound, self) if self._clamps_by_selecting else self._intrinsic("maximum", bound)

    def at_most(self, bound: Vector | float) -> Vector:
        return self.if_above(bound, bound, self) if self._clamps_by_selecting else self._intrinsic("minimum", bound)

    def largest(self, *others: Vector) -> Vector:
        """The maximum, which is a NaN wherever any of the vectors has one."""
        result = self
        for other in others:
            result = result.at_least(other)
        if (
            self.fn.target.is_x86 and self._is_float
        ):  # one comparison finds a NaN in either of two vectors, and all ones is a NaN
            for first in range(0, len(others), 2):
                pair = others[first : first + 2]
                mask = self.fn.value(f"fcmp uno {self.kind} {pair[0].name}, {pair[-1].name}")
                ones = self.fn.value(f"sext <{self.lanes} x i1> {mask} to <{self.lanes} x i{8 * self.element.bytes}>")
                result = result.bits("or", ones)
        return result

    def bits(self, op: str, other: int | str) -> Vector:
        """An integer operation (`and`, `or`, `xor`, `add`, `shl`, `lshr`, `ashr`) on each lane's bit pattern."""
        lane = f"i{8 * self.element.bytes}"
        kind = f"<{self.lanes} x {lane}>"
        pattern = self.fn.value(f"bitcast {self.kind} {self.name} to {kind}")
        result = self.fn.value(
            f"{op} {kind} {pattern}, {other if isinstance(other, str) else f'splat ({lane} {other})'}"
        )
        return self.derive(f"bitcast {kind} {result} to {self.kind}")

    def shuffle(self, lanes: Sequence[int], other: Vector | None = None) -> Vector:
        """The chosen `lanes` of this vector followed by `other`."""
        mask = f"<{len(lanes)} x i32> <" + ", ".join(f"i32 {operator.index(lane)}" for lane in lanes) + ">"
        sources = f"{self.kind} {self.name}, {self.kind} {other.name if other else 'poison'}"
        return Vector(self.fn, self.fn.value(f"shufflevector {sources}, {mask}"), len(lanes), self.element)

    def parts(self, lanes: int) -> list[Vector]:
        """Cut into vectors of `lanes`."""
        return [self.shuffle(range(start, start + lanes)) for start in range(0, self.lanes, lanes)]


def joined(vectors: Sequence[Vector]) -> Vector:
    """Equal vectors end to end, with the first repeated up to a power of two. LLVM splits what no register holds."""
    while len(vectors) > 1:
        seconds = [*vectors[1::2], vectors[0]]
        vectors = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(vectors[::2], seconds, strict=False)]
    return vectors[0]
