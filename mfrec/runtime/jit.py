"""These decorators compile kernels with Numba.

Kernels check no bounds. With NUMBA_BOUNDSCHECK=1, Numba checks every index, and simd.py every load and store.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numba
import numpy as np
from numba.core import event
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import PassManager
from numba.core.dispatcher import Dispatcher
from numba.core.untyped_passes import DeadBranchPrune, RewriteSemanticConstants, WithLifting

from mfrec.runtime.kernel_cache import KernelCache

Kernel: TypeAlias = Dispatcher  # a function that Numba compiles, for each set of argument types that it meets
# Kernels allocate nothing, so reference counting (_nrt) is off. fastmath would delete tests for NaN.
_OPTIONS = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy", "_nrt": False}


class _PruningFirst(CompilerBase):
    """This is Numba's pipeline, but it drops the branches that a variant never takes before it inlines closures.

    Numba would first paste a closure into each of those branches, which takes most of the time to compile a kernel.
    """

    def define_pipelines(self) -> list[PassManager]:
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(DeadBranchPrune, WithLifting)
        passes.add_pass_after(RewriteSemanticConstants, WithLifting)
        passes.finalize()
        return [passes]


def awaits_caching(function: Kernel) -> bool:
    """Return whether a kernel is missing from the cache on disk, and could be written there."""
    return vars(function)["_cache"].awaits_first_entry()


def compile_for(function: Kernel, *arguments: object) -> None:
    """Compile a kernel for the types of these arguments. It is not run, so their sizes and values do not matter."""
    function.compile(tuple(map(numba.typeof, arguments)))


@contextlib.contextmanager
def before_compiling(function: Kernel, action: Callable[[], None]) -> Iterator[None]:
    """Within this context, call `action` whenever Numba is about to load the kernel from its cache or compile it."""
    compile_now = function.compile

    def act_first(signature: object) -> object:
        action()
        return compile_now(signature)

    vars(function)["compile"] = act_first
    try:
        yield
    finally:
        del vars(function)["compile"]


def kernel(function: Callable[..., object], variant: tuple[object, ...] = ()) -> Kernel:
    """Compile on first call, and cache on disk. `variant` tells apart the kernels that are made from one closure."""
    function.__qualname__ = "_".join([function.__name__, *map(str, variant)])
    compiled = numba.njit(no_cfunc_wrapper=True, pipeline_class=_PruningFirst, **_OPTIONS)(function)
    compiled._cache = KernelCache(function)
    return compiled


def inline(function: Callable[..., object]) -> Kernel:
    """Compile a helper that Numba pastes into each kernel, so that constant arguments stay constants."""
    return numba.njit(inline="always", **_OPTIONS)(function)


def helper(function: Callable[..., object]) -> Kernel:
    """Compile a function that kernels call. It compiles faster than an `inline` one, and LLVM still inlines it."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


@helper
def mix(x: int) -> np.uint64:
    """Hash a counter to 64 pseudo-random bits, with the SplitMix64 finaliser."""
    z = np.uint64(x) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@helper
def below(counter: int, limit: int) -> np.int64:
    """Return a pseudo-random integer in [0, limit), for limit < 2**32."""
    return np.int64((mix(counter) >> np.uint64(32)) * np.uint64(limit) >> np.uint64(32))


class _CompileClock(event.Listener):
    """Adds up the seconds that this process has spent compiling kernels and loading them from the cache."""

    seconds = 0.0
    _depth = 0
    _start = 0.0

    def on_start(self, _: object) -> None:
        if not self._depth:
            self._start = time.perf_counter()
        self._depth += 1

    def on_end(self, _: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.seconds += time.perf_counter() - self._start


compile_clock = _CompileClock()
event.register("numba:compiler_lock", compile_clock)
