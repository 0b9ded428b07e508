"""LLVM's prefetch instruction, for numba kernels."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_READ_ACCESS, _HIGHEST_LOCALITY, _DATA_CACHE = 0, 3, 1


@intrinsic  # type: ignore[untyped-decorator]
def prefetch_element(typing_context: Any, array: Any, index: Any) -> Any:
    """Start loading `array[index]` of a flat array into the cache. `index` may be out of range."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(8).as_pointer())
        operands = [address, *map(ir.IntType(32), (_READ_ACCESS, _HIGHEST_LOCALITY, _DATA_CACHE))]
        function_type = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(
            builder.module.declare_intrinsic("llvm.prefetch", fnty=function_type), operands
        )

    return types.void(array, index), generate_code
