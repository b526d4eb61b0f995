"""Copies of bytes, each as plain Python and then as instructions, like the `primitives`."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from jitreplay.kernels.compiler.arguments import WORD, ByteArray, Int64Array, item_pointer
from jitreplay.kernels.intrinsics.primitives import INT32, Emitter, bytes_at, emits

Move = Callable[[Any, Any], None]


def _by_width(builder: Any, count: Any, use: Callable[[Move], None]) -> None:
    """Branch on a count of bytes, and in each branch `use` what emits a copy of that many from pointer to pointer.

    A call of memcpy costs more than a small field's copy. Up to 128 bytes, moves of a fixed width do: some from the
    start, and a last one that ends at the end.
    """

    def branch(leasts: list[int]) -> None:
        def in_moves(to: Any, start: Any) -> None:
            width = min(leasts[0], 32)
            for offset in (*map(WORD, range(0, leasts[0], width)), builder.sub(count, WORD(width))):
                cgutils.raw_memcpy(builder, builder.gep(to, [offset]), builder.gep(start, [offset]), WORD(width), 1)

        if len(leasts) > 1:
            middle = len(leasts) // 2
            with builder.if_else(builder.icmp_signed("<", count, WORD(leasts[middle]))) as (small, large):
                with small:
                    branch(leasts[:middle])
                with large:
                    branch(leasts[middle:])
        elif leasts[0] > 128:
            use(lambda to, start: cgutils.raw_memcpy(builder, to, start, count, 1))
        elif leasts[0] > 0:
            use(in_moves)

    branch([0, 1, 2, 4, 8, 16, 32, 64, 96, 129])


def copy_bytes(target: ByteArray, to: int, source: ByteArray, start: int, count: int) -> None:
    """Copy between ranges that don't overlap."""
    target[to : to + count] = source[start : start + count]


@emits(copy_bytes)
def _copy_bytes(context: Any, builder: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> None:
    to = item_pointer(context, builder, target, to, count)
    start = item_pointer(context, builder, source, start, count)
    _by_width(builder, count, lambda move: move(to, start))


def move_bytes(target: int, source: int, count: int) -> None:
    """Copy from address to address, in a call that is slower for a few bytes, and far quicker to compile."""
    bytes_at(target, count)[:] = bytes_at(source, count)


@emits(move_bytes)
def _move_bytes(context: Any, builder: Any, target: Any, source: Any, count: Any) -> None:
    pointers = (builder.inttoptr(address, ir.IntType(8).as_pointer()) for address in (target, source))
    cgutils.raw_memmove(builder, *pointers, count, 1)


def zero_bytes(target: int, count: int) -> None:
    bytes_at(target, count)[:] = 0


@emits(zero_bytes)
def _zero_bytes(context: Any, builder: Any, target: Any, count: Any) -> None:
    cgutils.memset(builder, builder.inttoptr(target, ir.IntType(8).as_pointer()), count, 0)


def copy_each(target: ByteArray, to: int, source: ByteArray, starts: Int64Array, shift: int, count: int) -> None:
    """Copy `count` bytes from `shift` past each of `starts`, and lay them end to end."""
    for i in range(len(starts)):
        copy_bytes(target, to + i * count, source, starts[i] + shift, count)


@emits(copy_each)
def _copy_each(
    context: Any, builder: Any, target: Any, to: Any, source: Any, starts: Any, shift: Any, count: Any
) -> None:
    def loop(move: Move) -> None:
        with cgutils.for_range(builder, builder.extract_value(starts, 1)) as each:
            start = builder.add(builder.load(item_pointer(context, builder, starts, each.index)), shift)
            move(
                item_pointer(context, builder, target, builder.add(to, builder.mul(each.index, count)), count),
                item_pointer(context, builder, source, start, count),
            )

    _by_width(builder, count, loop)


def stream_16(target: ByteArray, source: ByteArray, at: int) -> None:
    """Copy 16 bytes to an address that is a multiple of 16, past the caches."""
    target[at : at + 16] = source[at : at + 16]


def stream_64(target: ByteArray, source: ByteArray, at: int) -> None:
    target[at : at + 64] = source[at : at + 64]


def _emit_stream(width: int) -> Emitter:
    def emit(context: Any, builder: Any, target: Any, source: Any, at: Any) -> None:
        vector = ir.VectorType(WORD, width // 8).as_pointer()
        to, start = (
            builder.bitcast(item_pointer(context, builder, a, at, WORD(width)), vector) for a in (target, source)
        )
        store = builder.store(builder.load(start, align=1), to, align=width)
        store.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))

    return emit


emits(stream_16)(_emit_stream(16))
emits(stream_64)(_emit_stream(64))


def finish_streams() -> None:
    """Complete all such writes before any later one."""


@emits(finish_streams)
def _finish_streams(context: Any, builder: Any) -> None:
    builder.fence("seq_cst")
