"""One function being written. Python's loops unroll; `with` blocks emit run-time loops and branches."""

from __future__ import annotations

import functools
import hashlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from autotune.core.dtypes import FLOAT32, INT64, UINT8, DType
from autotune.core.extents import FREE_MARK, Extent, free_sizes_in, replaced
from autotune.jit.llvm_lock import sheltered
from autotune.jit.target import Target
from autotune.jit.values import Condition, Index, Int, Pointer, Vector, literal, llvm_type, operand


class Routine(ABC):
    """A function to generate. Subclasses are frozen dataclasses whose fields decide the code completely.

    Each is compiled on its own and known by a digest of its fields, so layers and candidates that
    need the same tile share one, and cached code is found without generating anything.

    A field may be an extent, at any depth. `emit` then finds an `Int` in its place, which the caller passes after the
    other arguments. So one text serves fixed and free sizes, and all free sizes share one routine.
    """

    element: DType = FLOAT32  # of its pointers and vectors, unless it says otherwise

    @abstractmethod
    def emit(self, fn: Function, /, *parameters: Any, **unused: Any) -> None:
        """Write the body. Each further parameter, annotated `Pointer` or `Int`, is one of the function's."""

    @property
    def callees(self) -> tuple[Routine, ...]:
        return ()

    @property
    def label(self) -> str:
        """For people who read assembly or a profile."""
        return type(self).__name__.lower()

    @functools.cached_property
    def _description(self) -> str:
        # Ctrl-C can jam a dataclass's guard against recursion. That thread then shows other objects as an ellipsis.
        text = repr(self)
        return sheltered(repr)(self) if "..." in text else text

    @functools.cached_property
    def symbol(self) -> str:
        return f"{self.label}_{hashlib.sha256(self._description.encode()).hexdigest()[:24]}"

    @functools.cached_property
    def free_sizes(self) -> list[Any]:
        """The extents among its fields, or the `Int`s that stand for them while its caller is written."""
        return free_sizes_in(self, (Extent, Int)) if FREE_MARK in self._description else []

    def receive_sizes(self, fn: Function) -> list[Int]:
        """The values of `free_sizes`, inside the function."""
        return [fn.parameter("i64") for _ in self.free_sizes]

    def write(self, target: Target) -> str:
        """An LLVM module that defines this routine."""
        fn = Function(target, self.element)
        parameters = [fn.parameter(kind) for kind in _parameter_kinds(type(self))]
        sizes = iter(self.receive_sizes(fn))
        routine = replaced(self, lambda _: next(sizes)) if self.free_sizes else self
        routine.emit(fn, *parameters)
        return fn.module(self.symbol)


class Kernel(Routine):
    """What a step calls. The values of its extents lie before its `arguments`, the first one nearest."""

    def receive_sizes(self, fn: Function) -> list[Int]:
        arguments: Pointer = fn.parameters[0]
        return [arguments.word(-1 - index) for index in range(len(self.free_sizes))]


@functools.cache
def _parameter_kinds(routine: type[Routine]) -> list[str]:
    parameters = list(inspect.signature(routine.emit, eval_str=True).parameters.values())[2:]
    return [{Pointer: "ptr", Int: "i64"}[parameter.annotation] for parameter in parameters]


@dataclass(frozen=True)
class Register:
    """A vector that changes inside a loop. It is written as a stack slot, which LLVM lifts into a register."""

    slot: Pointer
    lanes: int

    @property
    def value(self) -> Vector:
        return self.slot.load(self.lanes)

    def set(self, value: Vector) -> None:
        self.slot.store(value)

    def add_product(self, a: Vector, b: Vector) -> None:
        self.set(a.times_plus(b, self.value))


@dataclass(frozen=True)
class Exit:
    """The way out of an endless loop."""

    fn: Function
    label: str

    def when(self, condition: Condition) -> None:
        onward = self.fn.new_label()
        self.fn.line(f"br i1 {condition.name}, label %{self.label}, label %{onward}")
        self.fn.line(f"{onward}:")


class Function:
    def __init__(self, target: Target, element: DType = FLOAT32) -> None:
        self.target = target
        self.element = element
        self.lanes = target.lanes
        self.null = Pointer(self, "null", element)
        self.parameters: list[Any] = []
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}
        self._names = 0

    def parameter(self, kind: str) -> Any:
        """Add one of the kind "ptr" or "i64"."""
        name = f"%a{len(self.parameters)}"
        self.parameters.append(Pointer(self, name, self.element) if kind == "ptr" else Int(self, name))
        return self.parameters[-1]

    def line(self, text: str) -> None:
        self._lines.append(text)

    def value(self, instruction: str) -> str:
        self._names += 1
        self._lines.append(f"%v{self._names} = {instruction}")
        return f"%v{self._names}"

    def new_label(self) -> str:
        self._names += 1
        return f"b{self._names}"

    def external(self, name: str, result: str, *arguments: tuple[str, str]) -> str:
        """Call an intrinsic or another module's function, with (type, operand) pairs."""
        self._declarations[name] = f"declare {result} @{name}({', '.join(kind for kind, _ in arguments)})"
        call = f"call {result} @{name}({', '.join(f'{kind} {value}' for kind, value in arguments)})"
        if result != "void":
            return self.value(call)
        self.line(call)
        return ""

    def constant_bytes(self, data: bytes) -> Pointer:
        """The address of a table that is part of the code."""
        name = f"@table_{hashlib.sha256(data).hexdigest()[:16]}"
        items = ", ".join(f"i8 {byte}" for byte in data)
        self._declarations[name] = f"{name} = private constant [{len(data)} x i8] [{items}], align 64"
        return Pointer(self, name, UINT8)

    def call(self, routine: Routine, *arguments: Pointer | Index) -> None:
        typed = _typed(arguments)
        if [kind for kind, _ in typed] != _parameter_kinds(type(routine)):
            raise TypeError(f"wrong arguments for {routine.label}")
        self.external(routine.symbol, "void", *typed, *_typed(routine.free_sizes))

    def call_address(self, code: Pointer, *arguments: Pointer | Index) -> None:
        self.line(f"call void {code.name}({', '.join(f'{kind} {value}' for kind, value in _typed(arguments))})")

    def settle(self, registers: Iterable[Register]) -> None:
        """Emits nothing, but all work on the registers so far must be done before any load that follows.

        Left alone, LLVM moves loads up and arithmetic down until it runs out of registers and spills.
        """
        if self.target.isa == "avx512" and "avx512f" not in self.target.features:  # wide code, checked on a narrow CPU
            return
        kind = {"avx512": "v", "neon": "w"}.get(self.target.isa, "x")
        values = [f"{value.kind} {value.name}" for value in (register.value for register in registers)]
        constraints, operands = ",".join([*[kind] * len(values), "~{memory}"]), ", ".join(values)
        self.line(f'call void asm sideeffect "", "{constraints}"({operands})')

    def splat(self, value: float | Int, lanes: int | None = None, element: DType | None = None) -> Vector:
        element = element or self.element
        kind = llvm_type(element)
        if not isinstance(value, Int):
            return Vector(self, f"splat ({kind} {literal(value, element)})", lanes or self.lanes, element)
        scalar = self.value(f"sitofp i64 {value.name} to {kind}")
        single = Vector(self, self.value(f"insertelement <1 x {kind}> poison, {kind} {scalar}, i32 0"), 1, element)
        return single.shuffle([0] * (lanes or self.lanes))

    def stack(self, count: int, element: DType | None = None, align: int = 64) -> Pointer:
        element = element or self.element
        self._names += 1
        self._slots.append(f"%v{self._names} = alloca [{count} x {llvm_type(element)}], align {align}")
        return Pointer(self, f"%v{self._names}", element)

    def register(self, first: Vector) -> Register:
        self._names += 1
        self._slots.append(f"%v{self._names} = alloca {first.kind}")
        register = Register(Pointer(self, f"%v{self._names}", first.element), first.lanes)
        register.set(first)
        return register

    def counter(self, first: Index) -> Pointer:
        """A word that changes inside a loop."""
        slot = self.stack(1, INT64, align=8)
        slot.set_word(first)
        return slot

    @contextmanager
    def loop(self, stop: Index, start: Index = 0) -> Iterator[Index]:
        """Count from `start` up to `stop`. A loop that is known to run once is no loop."""
        if isinstance(stop, int) and isinstance(start, int) and stop == start + 1:
            yield start
            return
        body, end = self.new_label(), self.new_label()
        counter = self.counter(start)
        self.line(f"br i1 {self.value(f'icmp slt i64 {operand(start)}, {operand(stop)}')}, label %{body}, label %{end}")
        self.line(f"{body}:")
        index = counter.word()
        yield index
        following = index + 1
        counter.set_word(following)
        self.line(f"br i1 {following.equals(stop).name}, label %{end}, label %{body}")
        self.line(f"{end}:")

    def chunks(self, total: Index, size: int) -> Iterator[tuple[Index, int]]:
        """(start, length) over `total`: once inside a run-time loop for the whole chunks, then for the rest."""
        whole = total // size
        if whole != 0:
            with self.loop(whole) as chunk:
                yield chunk * size, size
        yield from self.tails(total, size)

    def tails(self, total: Index, size: int) -> Iterator[tuple[Index, int]]:
        """(start, length) over what whole chunks leave. For a run-time total, that is a branch for each of its bits."""
        start, rest = total // size * size, total % size
        if not isinstance(rest, Int):
            if rest:
                yield start, rest
            return
        for bit in reversed(range((size - 1).bit_length())):
            length = 1 << bit
            with self.when(rest & length > 0):
                yield start + (rest & -2 * length), length

    @contextmanager
    def forever(self) -> Iterator[Exit]:
        body, leave = self.new_label(), Exit(self, self.new_label())
        self.line(f"br label %{body}")
        self.line(f"{body}:")
        yield leave
        self.line(f"br label %{body}")
        self.line(f"{leave.label}:")

    @contextmanager
    def when(self, condition: Condition | bool) -> Iterator[None]:
        body, end = self.new_label(), self.new_label()
        test = condition.name if isinstance(condition, Condition) else str(condition).lower()
        self.line(f"br i1 {test}, label %{body}, label %{end}")
        self.line(f"{body}:")
        yield
        self.line(f"br label %{end}")
        self.line(f"{end}:")

    def module(self, symbol: str) -> str:
        parameters = ", ".join(f"{kind} {name}" for kind, name in _typed(self.parameters))
        # Without the widths, LLVM splits 512-bit vectors in two on Intel's processors.
        attributes = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'
        if self.target.is_x86:
            attributes += f' "tune-cpu"="{self.target.cpu}"'
        head = f'target triple = "{self.target.triple}"\ndefine void @{symbol}({parameters}) {attributes} {{'
        return "\n".join([head, *self._slots, *self._lines, "ret void", "}", *self._declarations.values()])


def _typed(arguments: Iterable[Pointer | Index]) -> list[tuple[str, str]]:
    return [("ptr", value.name) if isinstance(value, Pointer) else ("i64", operand(value)) for value in arguments]
