"""Two operations that numba lacks, in portable LLVM."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.extending import intrinsic


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, args[0]).data, [args[1]])


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Start loading `array[index]` into the cache."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, int32 = cgutils.voidptr_t, ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        address = builder.bitcast(_address(context, builder, signature, args), pointer)
        builder.call(function, [address, int32(0), int32(3), int32(1)])  # for reading, keep close, data
        return context.get_dummy_value()

    return types.void(array, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def load_word(typing_context: Any, data: Any, offset: Any) -> Any:
    """The eight bytes at `data[offset]`, at any alignment. The caller checks the bounds."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if config.BOUNDSCHECK:  # as when the parsers are fuzzed
            length = context.make_array(signature.args[0])(context, builder, args[0]).nitems
            for end in args[1], builder.add(args[1], args[1].type(7)):
                cgutils.do_boundscheck(context, builder, end, length)
        address = builder.bitcast(_address(context, builder, signature, args), ir.IntType(64).as_pointer())
        return builder.load(address, align=1)

    return types.uint64(data, types.int64), generate
