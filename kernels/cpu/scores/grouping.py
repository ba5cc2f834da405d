"""Sorting entries so that those which share a row of mode 0 lie together."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fasttucker.kernels.cpu.runtime.jit import helper, subroutine, trailing_zeros
from fasttucker.kernels.cpu.runtime.memory import carve, element_pointer, prefetch
from fasttucker.kernels.cpu.scores.entries import row_of

_SCAN = 64  # Words compared at once.


@helper
def _key(first: int, owner: int, mask: int, scale: int) -> int:
    return (first & mask) + (owner * scale >> 32) * (mask + 1)


@subroutine
def sort_entries(entries: Any, count: int, key: Any, records: Any, carry: Any, memory: Any) -> None:
    """Counting-sort the entries into contiguous `records`, with 16 bytes of `memory` for each.

    `key` is (rows of mode 0, owner mode, ranges, scale). Entries go first by which of the ranges
    their owner's row × scale / 2³² falls in, and then by the low bits of their first index; rows
    that collide there only make shorter groups. `carry` is (source, target, positions) for one
    value per entry; with an empty source, `positions` gets where each entry came from.
    """
    (source, target, positions), (rows, owner, ranges, scale) = carry, key
    order, buckets = len(entries[2]), 1
    while buckets < rows and buckets * ranges < count:
        buckets *= 2
    (words, stride, columns), mask = entries, buckets - 1
    firsts, owners = words[columns[0] :], words[columns[owner] :]
    starts, memory = carve(memory, buckets * ranges, types.int32)
    keys, memory = carve(memory, count, types.int32)
    turns, memory = carve(memory, count, types.int32)
    for bucket in range(starts.size):
        starts[bucket] = 0
    # Separate passes, so that no store's address waits for a count that was only just raised.
    if stride == order:  # A constant stride lets LLVM vectorise.
        for entry in range(count):
            keys[entry] = _key(firsts[entry * order], owners[entry * order], mask, scale)
    else:
        for entry in range(count):
            keys[entry] = _key(firsts[entry * stride], owners[entry * stride], mask, scale)
    for entry in range(count):
        prefetch(records, entry * order)  # The scatter below is too random for the hardware to see.
        prefetch(target, entry)
        bucket = keys[entry]
        turns[entry] = turn = starts[bucket]
        starts[bucket] = turn + 1
    taken = 0
    for bucket in range(starts.size):
        starts[bucket], taken = taken, taken + starts[bucket]
    for entry in range(count):
        place = starts[keys[entry]] + turns[entry]
        for mode in range(order):
            records[place * order + mode] = row_of(entries, entry, mode)
        if source.size:
            target[place] = source[entry]
        else:
            positions[place] = entry


@helper
def first_at_least(entries: Any, count: int, mode: int, row: int) -> int:
    """In sorted entries, where the range that starts at `row` of the owner mode begins."""
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if row_of(entries, middle, mode) < row else (low, middle)
    return low


@intrinsic(prefer_literal=True)
def _changes(_: Any, records: Any, top: Any, order: Any) -> Any:
    """Bit i × order is set if record top + i starts with another index than the one before it."""
    stride, words = order.literal_value, ir.VectorType(ir.IntType(32), _SCAN)
    firsts = sum(1 << record * stride for record in range((_SCAN - 1) // stride))

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        loaded, word = [], arguments[1].type
        for record in (arguments[1], builder.sub(arguments[1], word(1))):
            at = builder.mul(record, word(stride))
            pointer = element_pointer(context, builder, records, arguments[0], at, _SCAN)
            loaded.append(builder.load(builder.bitcast(pointer, words.as_pointer()), align=4))
        return builder.and_(builder.bitcast(builder.icmp_signed("!=", *loaded), word), word(firsts))

    return types.int64(records, types.int64, order), emit


@helper
def find_groups(order: int, records: Any, count: int, starts: Any) -> int:
    """Write where each run of one first index starts, then `count`, and return the runs."""
    groups, top = 1, 1
    starts[0] = 0
    while top * order + _SCAN <= count * order:
        changes = _changes(records, top, order)
        while changes:
            starts[groups] = top + trailing_zeros(changes) // order
            groups, changes = groups + 1, changes & (changes - 1)
        top += (_SCAN - 1) // order
    for place in range(top, count):
        starts[groups] = place
        groups += records[place * order] != records[(place - 1) * order]
    starts[groups] = count
    return groups
