"""A keyed permutation of any range, which can be read at any place without being stored."""

from typing import Any

from numba import types

from fasttucker.kernels.cpu.runtime.jit import helper, subroutine

_SCAN = 64
_u32 = types.uint32


@helper
def _mix(x: int, key: int) -> int:
    """Sixteen well-mixed bits."""
    x = _u32(_u32(x ^ key) * _u32(0x9E3779B1))
    return _u32(_u32(_u32(x ^ _u32(x >> _u32(15))) * _u32(0x85EBCA6B)) >> _u32(16))


@helper
def _feistel(x: int, bits: int, highs: int, keys: Any) -> int:
    """A keyed bijection on [0, highs × 2^bits), in 32-bit steps that LLVM vectorises."""
    mask = _u32((1 << bits) - 1)
    low = _u32(x & mask)
    high = _u32(x >> bits)
    for first, second in ((keys[0], keys[1]), (keys[2], keys[3])):
        low = _u32(_u32(low + _mix(high, _u32(first))) & mask)
        high = _u32(high + _u32(_u32(_mix(low, _u32(second)) * highs) >> _u32(16)))
        high = min(high, _u32(high - highs))
    return _u32(_u32(high << bits) | low)


@helper
def keys_for(seed: int, epoch: int, window: int) -> Any:
    """Four round keys, from SplitMix64's finaliser."""
    state = previous = types.uint64(0)
    for part in (seed, epoch, window, 0):
        previous = state
        state = state + types.uint64(part) + types.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> types.uint64(30)) * types.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> types.uint64(27)) * types.uint64(0x94D049BB133111EB)
        state ^= state >> types.uint64(31)
    half = types.uint64(32)
    return _u32(state), _u32(state >> half), _u32(previous), _u32(previous >> half)


@subroutine
def permute(numbers: Any, count: int, size: int, keys: Any) -> None:
    """Replace `count` numbers below `size` with their images."""
    bits = _u32(0)
    while 1 << 2 * bits < size:
        bits = _u32(bits + 1)
    highs = _u32(-(-size >> bits))
    for at in range(count):
        numbers[at] = _feistel(numbers[at], bits, highs, keys)
    for first in range(0, count, _SCAN):  # The bijection's range is slightly too large.
        end = min(count, first + _SCAN)
        largest = _u32(0)
        for at in range(first, end):
            largest = max(largest, numbers[at])
        for at in range(first, end if largest >= size else first):
            while numbers[at] >= size:
                numbers[at] = _feistel(numbers[at], bits, highs, keys)
