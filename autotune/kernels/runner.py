"""The generated runtime: it takes a team of threads through a table of steps, in one native call.

A thread starts on its own share of a step's items, which keeps it on the same pixels from layer to
layer, and then helps the others from the far ends of theirs. A step ends when its count of finished items
is full, so a thread that wakes late, or never, holds nobody up.

It calls no system function by name. The pool gives it their addresses, as `PoolCalls` lists them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

from autotune.core.dtypes import UINT8
from autotune.jit.function import Function, Routine
from autotune.jit.values import Condition, Index, Int, Pointer, choose
from autotune.system.backends.interface import CALL_ARGUMENTS, PoolCalls

_SPINS_BEFORE_NAPS = 2000
_BACK = 2**32  # one word counts the claims on the front of a share and, in these units, those on its back


class StepWord(IntEnum):
    """The words of a step."""

    CODE, ARGUMENTS, ITEMS, THREADS = range(4)


class TableWord(IntEnum):
    """The words of a table of steps."""

    ENTRIES, COUNT, THREADS, SCRATCH, SCRATCH_PITCH = range(5)  # the pitch, from thread to thread, is in bytes
    COUNTERS = 5  # a row of finished items by step, then a row of claimed items for each thread's share
    COUNTER_PITCH = 6
    STAMPS = 7  # two words of the clock for the start and for each step's end, or null
    NAPS = 8  # whether threads that steps leave out sleep through them, which saves energy but wakes them late
    SPANS = 9  # a Span for each thread and step, or null
    SPINS = 10  # before a wait gives the core away on every turn, in case the thread that it waits for needs it
    CREW = 11  # the words of the pool that runs it


class SpanWord(IntEnum):
    """The words that tell of one thread's work in one step."""

    START, END, ITEMS, WORDS = 0, 2, 4, 8


class PoolWord(IntEnum):
    """The words that a team shares. Each that changes has a cache line of its own."""

    JOB, STOP, JOINED, LEFT = 0, 1, 16, 32
    CALLS = 48  # the words of each of the `PoolCalls` in turn
    WORDS = CALLS + len(PoolCalls._fields) * (1 + CALL_ARGUMENTS)


def _call_words(crew: Pointer, name: str) -> Pointer:
    return crew.words(PoolWord.CALLS + PoolCalls._fields.index(name) * (1 + CALL_ARGUMENTS))


def _system_call(fn: Function, crew: Pointer, name: str) -> Condition:
    """Make one of the `PoolCalls`. Whether it returned 0."""
    call = _call_words(crew, name)
    arguments = ", ".join(f"i64 {call.word(1 + index).name}" for index in range(CALL_ARGUMENTS))
    status = fn.value(f"call i32 {call.pointer(0).name}({arguments})")
    return Condition(fn, fn.value(f"icmp eq i32 {status}, 0"))


def _wait(
    fn: Function, job: Pointer, done: Callable[[], Condition], give_way: Callable[[], None] | None = None
) -> None:
    turns = fn.counter(0)
    with fn.forever() as leave:
        leave.when(done())
        turns.set_word(turns.word() + 1)
        if fn.target.is_x86:
            fn.external("llvm.x86.sse2.pause", "void")
        else:
            fn.external("llvm.aarch64.isb", "void", ("i32", "15"))
        with fn.when(turns.word() > job.word(TableWord.SPINS)):
            if give_way:
                give_way()
            else:
                _system_call(fn, job.pointer(TableWord.CREW), "give_way")


def _read_clock(fn: Function, job: Pointer, stamp: Pointer) -> None:
    call = _call_words(job.pointer(TableWord.CREW), "read_clock")
    address = Int(fn, fn.value(f"ptrtoint ptr {stamp.name} to i64"))
    fn.call_address(call.pointer(0), choose(call.word(1).equals(0), address, call.word(1)), address)


def _stamp(fn: Function, job: Pointer, index: Index) -> None:
    with fn.when(~job.word(TableWord.STAMPS).equals(0)):
        _read_clock(fn, job, job.pointer(TableWord.STAMPS).words(index * 2))


@contextmanager
def _spanned(fn: Function, job: Pointer, index: Index) -> Iterator[Pointer]:
    """Gives a counter for the items that are done inside."""
    is_wanted, span = (
        ~job.word(TableWord.SPANS).equals(0),
        job.pointer(TableWord.SPANS).words(index * SpanWord.WORDS.value),
    )
    with fn.when(is_wanted):
        _read_clock(fn, job, span.words(SpanWord.START))
    yield (taken := fn.counter(0))
    with fn.when(is_wanted):
        _read_clock(fn, job, span.words(SpanWord.END))
        span.words(SpanWord.ITEMS).set_word(taken.word())


@contextmanager
def _denormals_flushed(fn: Function) -> Iterator[None]:
    """Denormals cost some processors a hundred cycles each. The caller's rounding and traps are set aside too."""
    if fn.target.is_x86:
        saved, ours = fn.counter(0), fn.counter(0x9FC0)
        fn.external("llvm.x86.sse.stmxcsr", "void", ("ptr", saved.name))
        fn.external("llvm.x86.sse.ldmxcsr", "void", ("ptr", ours.name))
        yield
        fn.external("llvm.x86.sse.ldmxcsr", "void", ("ptr", saved.name))
    else:
        control = fn.external("llvm.aarch64.get.fpcr", "i64")
        fn.external("llvm.aarch64.set.fpcr", "void", ("i64", str(1 << 24)))
        yield
        fn.external("llvm.aarch64.set.fpcr", "void", ("i64", control))


@dataclass(frozen=True)
class Member(Routine):
    """One thread's way through the steps."""

    def emit(self, fn: Function, job: Pointer, thread: Int) -> None:
        scratch = job.pointer(TableWord.SCRATCH).to(UINT8) + thread * job.word(TableWord.SCRATCH_PITCH)
        crew = job.pointer(TableWord.CREW)
        idle_turns, is_left_out = fn.counter(0), fn.counter(0)

        def give_way() -> None:
            idle_turns.set_word(idle_turns.word() + is_left_out.word())
            with fn.when(is_left_out.word().equals(0)):
                _system_call(fn, crew, "give_way")
            with fn.when(idle_turns.word() > _SPINS_BEFORE_NAPS):
                _system_call(fn, crew, "prepare_nap")
                _system_call(fn, crew, "nap")

        with _denormals_flushed(fn), fn.loop(job.word(TableWord.COUNT)) as step:
            entry = job.pointer(TableWord.ENTRIES).words(step * len(StepWord))
            finished, items = job.pointer(TableWord.COUNTERS).words(step), entry.word(StepWord.ITEMS)
            is_left_out.set_word(job.word(TableWord.NAPS))
            with fn.when(thread < entry.word(StepWord.THREADS)):
                is_left_out.set_word(0)
                idle_turns.set_word(0)
                with _spanned(fn, job, thread * job.word(TableWord.COUNT) + step) as taken:
                    self._take_items(fn, entry, finished, job.word(TableWord.COUNTER_PITCH), thread, scratch, taken)
            _wait(fn, job, lambda: finished.atomic_word().equals(items), give_way)
            with fn.when(thread.equals(0)):
                _stamp(fn, job, step + 1)

    def _take_items(
        self, fn: Function, entry: Pointer, finished: Pointer, pitch: Int, thread: Int, scratch: Pointer, taken: Pointer
    ) -> None:
        items, threads, turn = entry.word(StepWord.ITEMS), entry.word(StepWord.THREADS), fn.counter(0)
        previous = fn.counter(-2)
        with fn.forever() as all_taken:
            owner = (thread + turn.word()) % threads
            first, stop = owner * items // threads, (owner + 1) * items // threads
            claimed, count = finished.words((owner + 1) * pitch), fn.counter(0)
            is_own = turn.word().equals(0)
            with fn.forever() as share_taken:
                claims = claimed.atomic_word()  # a look first, which leaves the line shared
                share_taken.when(~(claims % _BACK + claims // _BACK < stop - first))
                claims = claimed.atomic_add(choose(is_own, 1, _BACK))
                share_taken.when(~(claims % _BACK + claims // _BACK < stop - first))
                item = choose(is_own, first + claims % _BACK, stop - 1 - claims // _BACK)
                code, arguments = entry.pointer(StepWord.CODE), entry.pointer(StepWord.ARGUMENTS)
                fn.call_address(code, arguments, item, scratch, previous.word())
                previous.set_word(item)
                count.set_word(count.word() + 1)
            with fn.when(count.word() > 0):
                taken.set_word(taken.word() + count.word())
                all_taken.when((finished.atomic_add(count.word()) + count.word()).equals(items))
            turn.set_word(turn.word() + 1)
            all_taken.when(turn.word().equals(threads))


@dataclass(frozen=True)
class Follower(Routine):
    """The whole life of a pool thread."""

    @property
    def callees(self) -> tuple[Routine, ...]:
        return (Member(),)

    def emit(self, fn: Function, crew: Pointer) -> None:
        with fn.forever() as leave:
            with fn.forever() as woken:  # a signal ends the wait early
                woken.when(_system_call(fn, crew, "wait"))
            leave.when(crew.word(PoolWord.STOP) > 0)
            fn.call(Member(), crew.pointer(PoolWord.JOB), crew.words(PoolWord.JOINED).atomic_add(1) + 1)
            crew.words(PoolWord.LEFT).atomic_add(1)


@dataclass(frozen=True)
class Leader(Routine):
    """The caller's part: wake the workers, work, and return only when none of them is still in the job."""

    @property
    def callees(self) -> tuple[Routine, ...]:
        return (Member(),)

    def emit(self, fn: Function, crew: Pointer, job: Pointer) -> None:
        job.words(TableWord.CREW).set_pointer(crew)
        helpers = job.word(TableWord.THREADS) - 1
        counters = job.pointer(TableWord.COUNTERS)
        _stamp(fn, job, 0)
        with fn.loop((helpers + 2) * job.word(TableWord.COUNTER_PITCH)) as index:
            counters.words(index).set_word(0)
        crew.words(PoolWord.JOB).set_pointer(job)
        crew.words(PoolWord.JOINED).set_word(0)
        crew.words(PoolWord.LEFT).set_word(0)
        with fn.loop(helpers):
            _system_call(fn, crew, "post")
        fn.call(Member(), job, 0)
        awake = fn.counter(helpers)
        with fn.forever() as leave:
            leave.when(~_system_call(fn, crew, "try_wait"))
            awake.set_word(awake.word() - 1)
        _wait(fn, job, lambda: crew.words(PoolWord.LEFT).atomic_word().equals(awake.word()))
