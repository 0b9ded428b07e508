"""numba compilation that releases the GIL and caches the machine code on disk."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import njit

F = TypeVar("F", bound=Callable[..., Any])


def jit_compile(*fast_math_flags: str, inline: bool = False) -> Callable[[F], F]:
    """Return a decorator that compiles a function with LLVM's `fast_math_flags`.

    With `inline`, it is inlined into its callers, whose loops can then be vectorized.
    """
    options = {"nogil": True, "error_model": "numpy", "fastmath": set(fast_math_flags) or False}
    options["forceinline"] = inline

    def compile_function(function: F) -> F:
        try:
            return cast(F, njit(cache=True, **options)(function))
        except RuntimeError:  # A read-only container has no directory for the cache.
            return cast(F, njit(**options)(function))

    return compile_function
