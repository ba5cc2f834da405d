"""For kernels that give each lane of one float32 register a problem of its own."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fasttucker.kernels.cpu.runtime.memory import element_pointer
from fasttucker.kernels.cpu.runtime.simd.tile import INT32, Tile, lanes_of, shuffle, splat

_LANES = lanes_of(types.float32)
_VECTOR = Tile(types.float32, 1, _LANES)


@intrinsic
def sum_neighbours(_: Any, vector: Any, count: Any) -> Any:
    """Each lane gets the sum over its run of `count` lanes, a power of two."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        ((summed,),) = _VECTOR.unpack(builder, arguments[0])
        distance = _LANES
        while distance := distance // 2:
            partner = shuffle(builder, summed, summed, (lane ^ distance for lane in range(_LANES)))
            wanted = builder.icmp_signed(">", arguments[1], arguments[1].type(distance))
            summed = builder.select(wanted, builder.fadd(summed, partner), summed)
        return _VECTOR.pack(builder, [[summed]])

    return _VECTOR(_VECTOR, types.int64), emit


@intrinsic
def uniform(_: Any, counters: Any, key: Any) -> Any:
    """A number in (0, 1] for each of a register's int32 counters: a hash of it and the key."""
    words = ir.VectorType(INT32, _LANES)

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        word = arguments[1].type
        pointer = element_pointer(context, builder, counters, arguments[0], word(0), _LANES)
        bits = builder.load(builder.bitcast(pointer, words.as_pointer()), align=4)
        key = arguments[1]
        for _ in range(2):  # Else neighbouring keys would only swap the counters' results.
            key = builder.mul(key, word(0x3F58476D1CE4E5B9))
            key = builder.xor(key, builder.lshr(key, word(31)))
        for half in (key, builder.lshr(key, word(32))):
            bits = builder.xor(bits, splat(builder, builder.trunc(half, INT32), _LANES))
            for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finaliser.
                bits = builder.xor(bits, builder.lshr(bits, words([shift] * _LANES)))
                bits = builder.mul(bits, words([factor] * _LANES))
        odd = builder.or_(builder.lshr(bits, words([1] * _LANES)), words([1] * _LANES))
        real = builder.sitofp(odd, _VECTOR.register)
        return _VECTOR.pack(builder, [[builder.fmul(real, real.type([2.0**-31] * _LANES))]])

    return _VECTOR(counters, types.int64), emit


@intrinsic
def pick(_: Any, source: Any, indices: Any) -> Any:
    """The source's elements at a register's worth of indices."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        vector = _VECTOR.register(None)
        word = ir.IntType(64)
        for lane in range(_LANES):
            at = builder.load(element_pointer(context, builder, indices, arguments[1], word(lane)))
            pointer = element_pointer(
                context, builder, source, arguments[0], builder.zext(at, word)
            )
            vector = builder.insert_element(vector, builder.load(pointer), INT32(lane))
        return _VECTOR.pack(builder, [[vector]])

    return _VECTOR(source, indices), emit
