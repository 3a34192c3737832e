"""Just-in-time compilation: Redan's only Numba decorators. Only the `jit` modules use Numba's private names.

- `kernel`: Python calls it. It releases the GIL, and is cached on disk under `jit_key.digest`.
- `helper`: only compiled code calls it. It is cached as part of each kernel that reaches it.
- `jitable`: a helper that stays a plain function when Python calls it.
- `inlined`: a helper that is pasted into its caller, and takes the caller's options.
- `by_reference`: a large named tuple, which compiled code passes as one pointer.

Options, as keywords of the first three:

- `fastmath`: True, or the LLVM flags to allow. A bound may use only those that its slack allows for.
- `ieee_division`: division by zero gives an infinity or NaN, as in NumPy, and raises nothing.
- `allocates`: False turns reference counts off. They can cost more than a small function's work, and threads
  contend for them. Such a function cannot make an array, nor return one to Python.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeAlias, TypedDict, Unpack

import numba
from numba import extending
from numba.core import caching, compiler, event, serialize
from numba.typed import List

from redan.core import cache, jit_key, jit_struct
from redan.core.jit_pipeline import HelperCompiler, KernelCompiler, NumbaObject

TypedList = List
by_reference = jit_struct.by_reference
# A function, or a decorator that makes one. Numba checks the types of arguments when it compiles a call.
Compiled: TypeAlias = Callable[..., Any]


class CompileOptions(TypedDict, total=False):
    """How a function is compiled. The module's docstring explains each option."""

    fastmath: bool | set[str]
    ieee_division: bool
    allocates: bool
    # For a kernel: whether it is also `inlined`.
    inline: bool


def _numba_options(options: CompileOptions) -> dict[str, object]:
    # Each is always given. Left out, it is inherited from whichever caller happens to be compiled first.
    return {
        "fastmath": options.get("fastmath", False),
        "error_model": "numpy" if options.get("ieee_division", False) else "python",
        "_nrt": options.get("allocates", True),
        "no_cfunc_wrapper": True,
    }


def _helper_options(options: CompileOptions) -> dict[str, object]:
    return {**_numba_options(options), "pipeline_class": HelperCompiler}


def kernel(function: Compiled | None = None, **options: Unpack[CompileOptions]) -> Compiled:
    """Compile `function` on its first call with each set of types."""
    if function is None:
        return partial(kernel, **options)
    inlining = "always" if options.get("inline") else "never"
    decorator = numba.njit(
        nogil=True, inline=inlining, pipeline_class=KernelCompiler, **_numba_options(options)
    )
    dispatcher = decorator(function)
    dispatcher._cache = _KernelCache(dispatcher)
    return dispatcher


def helper(function: Compiled | None = None, **options: Unpack[CompileOptions]) -> Compiled:
    """Compile `function` for compiled callers only."""
    if function is None:
        return partial(helper, **options)
    return numba.njit(no_cpython_wrapper=True, **_helper_options(options))(function)


def jitable(function: Compiled | None = None, **options: Unpack[CompileOptions]) -> Compiled:
    """Let compiled code call `function`, which is returned unchanged."""
    if function is None:
        return partial(jitable, **options)
    jit_key.depend(function, _numba_options(options))
    return extending.register_jitable(**_helper_options(options))(function)


def inlined(function: Compiled) -> Compiled:
    """Paste `function` into its compiled callers. Keep it small: this compiles slowly."""
    return numba.njit(inline="always")(function)


def overload(generic: Compiled, **options: Unpack[CompileOptions]) -> Callable[[Compiled], Compiled]:
    """Decorate a function that, given the Numba types of a call to `generic`, returns the code to compile."""

    def register(choose: Compiled) -> Compiled:
        jit_key.depend(generic, choose, _numba_options(options))
        return extending.overload(generic, jit_options=_helper_options(options), strict=False)(choose)

    return register


def implement(
    generic: Compiled, for_class: type, function: Compiled, **options: Unpack[CompileOptions]
) -> None:
    """Compile calls to `generic` as `function` where the first argument is the named tuple `for_class`."""

    def choose(first: NumbaObject, *_: NumbaObject) -> Compiled | None:
        if getattr(first, "instance_class", None) is not for_class:
            return None
        return getattr(function, "py_func", function)

    # Tied to the class and not to `generic`, so that one class's key leaves out the others' code.
    jit_key.depend(for_class, generic, function, _numba_options(options))
    extending.overload(generic, jit_options=_helper_options(options), strict=False)(choose)


def _type_popcount(context: NumbaObject, word: NumbaObject) -> tuple[NumbaObject, Compiled]:
    return numba.int64(word), lambda context, builder, signature, values: builder.ctpop(values[0])


# For compiled code: the number of bits that are set in a 64-bit word.
popcount: Compiled = extending.intrinsic(_type_popcount)
jit_key.depend(popcount, _type_popcount)


@contextmanager
def on_compile(notify: Callable[[], None]) -> Iterator[None]:
    """Within the block, call `notify` when the first compilation starts. A cached kernel starts none."""

    class FirstCompilation(event.Listener):
        notified = False

        def on_start(self, _: object) -> None:
            if not self.notified:
                self.notified = True
                notify()

        def on_end(self, _: object) -> None:
            pass

    with event.install_listener("numba:compile", FirstCompilation()):
        yield


class _KernelCache(caching.NullCache):
    """Takes the place of Numba's cache, which misses changes to other files and races on its index.

    Whatever goes wrong here, such as a private name that a later Numba lacks, the kernel is just compiled.
    """

    def __init__(self, dispatcher: NumbaObject) -> None:
        self._dispatcher = dispatcher

    def _key(self, signature: NumbaObject) -> str:
        processor = self._dispatcher.targetctx.codegen().magic_tuple()
        digest = jit_key.digest(self._dispatcher, signature, processor)
        return f"{self._dispatcher.__name__}-{digest[:32]}.kernel"

    def load_overload(self, signature: NumbaObject, context: NumbaObject) -> NumbaObject:
        context.refresh()
        with suppress(Exception):
            if entry := cache.load(self._key(signature)):
                return compiler.CompileResult._rebuild(context, *pickle.loads(entry))
        return None

    def save_overload(self, signature: NumbaObject, result: NumbaObject) -> None:
        with suppress(Exception):
            # Such code holds addresses that are valid in this process only.
            if not result.lifted and not result.library.has_dynamic_globals:
                cache.store(self._key(signature), serialize.dumps(result._reduce()))
