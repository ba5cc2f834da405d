"""Sorting a chunk's entries so that those which share a row of mode 0 lie together."""

from typing import Any

from numba import types

from fasttucker.kernels.cpu.entries import row_of
from fasttucker.kernels.cpu.jit import helper
from fasttucker.kernels.cpu.memory import carve


def grouping_bytes(order: int, chunk: int) -> int:
    return 4 * (chunk * (order + 4) + 1)


@helper
def group_entries(
    plan: Any, entries: Any, count: int, rows: int, per_entry: Any, carried: Any, memory: Any
) -> Any:
    """Counting-sort the entries by the low bits of their first index, `per_entry` into `carried`.

    Returns the sorted records (the entry's position, then its other indices), each group's start
    and row, the number of groups, and the unused memory. Rows that collide only make shorter groups.
    """
    buckets = 1
    while buckets < min(rows, count):
        buckets *= 2
    records, memory = carve(memory, count * plan.order, types.int32)
    starts, memory = carve(memory, count + 1, types.int32)
    group_rows, memory = carve(memory, count + 1, types.int32)
    cursors, memory = carve(memory, buckets, types.int32)
    for bucket in range(buckets):
        cursors[bucket] = 0
    for entry in range(count):
        cursors[row_of(entries, entry, 0) & (buckets - 1)] += 1

    groups = taken = 0
    for bucket in range(buckets):
        size = cursors[bucket]
        cursors[bucket] = starts[groups] = taken
        group_rows[groups] = bucket
        groups += size > 0
        taken += size

    for entry in range(count):
        bucket = row_of(entries, entry, 0) & (buckets - 1)
        place = cursors[bucket]
        cursors[bucket] = place + 1
        records[place * plan.order] = entry
        for mode in range(1, plan.order):
            records[place * plan.order + mode] = row_of(entries, entry, mode)
        carried[place] = per_entry[entry]

    if rows > buckets:
        groups, previous = 0, -1
        for place in range(count):
            row = row_of(entries, records[place * plan.order], 0)
            starts[groups], group_rows[groups] = place, row
            groups += row != previous
            previous = row
    starts[groups] = count
    return records, starts, group_rows, groups, memory
