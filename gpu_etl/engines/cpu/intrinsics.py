"""Operations that numba lacks, in portable LLVM."""

from typing import Any

from llvmlite import ir
from numba import types, uint64
from numba.core import cgutils, config, typing
from numba.extending import intrinsic

from gpu_etl.engines.jit import scalar

BLOCK = 512  # rows that a kernel takes through several short loops, which the compiler can then vectorize
GOLDEN = 0x9E3779B97F4A7C15  # as a multiplier, it spreads a run of keys most evenly


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit the address of `array[index]`, where those are the intrinsic's first two arguments."""
    return builder.gep(context.make_array(signature.args[0])(context, builder, args[0]).data, [args[1]])


def _load(context: Any, builder: Any, signature: Any, args: Any, kind: Any, items: int) -> Any:
    """Emit an unaligned load of `kind`, which covers `items` elements from `array[index]`."""
    if config.BOUNDSCHECK:  # as when the parsers are fuzzed
        length = context.make_array(signature.args[0])(context, builder, args[0]).nitems
        for end in args[1], builder.add(args[1], args[1].type(items - 1)):
            cgutils.do_boundscheck(context, builder, end, length)
    return builder.load(builder.bitcast(_address(context, builder, signature, args), kind.as_pointer()), align=1)


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Start loading `array[index]` into the cache."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = cgutils.voidptr_t
        int32 = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        address = builder.bitcast(_address(context, builder, signature, args), pointer)
        builder.call(function, [address, int32(0), int32(3), int32(1)])  # for reading, keep close, data
        return context.get_dummy_value()

    return types.void(array, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def load_word(typing_context: Any, data: Any, offset: Any) -> Any:
    """Load the eight bytes at `data[offset]`, at any alignment. The caller checks the bounds."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load(context, builder, signature, args, ir.IntType(64), 8)

    return types.uint64(data, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def store_word(typing_context: Any, data: Any, offset: Any, word: Any) -> Any:
    """Store eight bytes at `data[offset]`, at any alignment. The caller checks the bounds."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(_address(context, builder, signature, args), ir.IntType(64).as_pointer())
        builder.store(args[2], address, align=1)
        return context.get_dummy_value()

    return types.void(data, types.int64, types.uint64), generate


@intrinsic  # type: ignore[untyped-decorator]
def equal_bits(typing_context: Any, array: Any, offset: Any, value: Any) -> Any:
    """Give a bit for each of 64 integers from `array[offset]`, set if it is `value`. The caller checks the bounds."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(context.get_data_type(array.dtype), 64)
        first = builder.insert_element(kind(None), builder.trunc(args[2], kind.element), ir.IntType(32)(0))
        spread = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), 64)(None))
        same = builder.icmp_unsigned("==", _load(context, builder, signature, args, kind, 64), spread)
        return builder.bitcast(same, ir.IntType(64))

    return types.uint64(array, types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def lowest_bit(typing_context: Any, word: Any) -> Any:
    """Give the index of the lowest bit that is set, or 64 if none is."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.false_bit)

    return types.int64(types.uint64), generate


@intrinsic  # type: ignore[untyped-decorator]
def bit_length(typing_context: Any, word: Any) -> Any:
    """Give the number of bits up to the highest that is set, as Python's `int.bit_length` does."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sub(args[0].type(64), builder.ctlz(args[0], cgutils.false_bit))

    return types.int64(types.uint64), generate


@intrinsic  # type: ignore[untyped-decorator]
def stack_words(typing_context: Any) -> Any:
    """Make an uninitialized array of BLOCK int64 words, which lasts until the calling function returns."""
    kind = types.Array(types.int64, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        data = cgutils.alloca_once(builder, ir.IntType(64), BLOCK)
        length = cgutils.intp_t(BLOCK)
        width = cgutils.intp_t(8)
        context.populate_array(array, data=data, shape=[length], strides=[width], itemsize=width, meminfo=None)
        return array._getvalue()

    return typing.signature(kind), generate


@intrinsic  # type: ignore[untyped-decorator]
def wide_vectors(typing_context: Any) -> Any:
    """Let the calling function use 512-bit vectors where there are any. LLVM stops at 256 unless it is asked."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')  # llvmlite's own `add` knows only flags
        return context.get_dummy_value()

    return types.void(), generate


@intrinsic  # type: ignore[untyped-decorator]
def set_bits(typing_context: Any, word: Any) -> Any:
    """Count the bits that are set."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.uint64), generate


@scalar
def zeros_in(block: Any, first: int, length: int) -> int:
    """Give a bit for each zero among the 64 words from `first` of a stack array, as far as `length`."""
    return equal_bits(block, first, 0) & ~uint64(0) >> uint64(max(0, first + 64 - length))
