"""Numba's compiler, changed so that a kernel and its helpers are optimised once, together.

Numba optimises each function with all that it calls, and makes machine code for the lot. A helper five calls
deep is then optimised six times, and only the last copy runs. Here a helper is only simplified on its own,
and waits for a kernel to link it. That halves the time to compile a search.
"""

import gc
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import binding
from numba.core import codegen, compiler

# An object of Numba's compiler, which has no type annotations.
NumbaObject: TypeAlias = Any


class KernelCompiler(compiler.Compiler):
    """Compiles as Numba does, without the garbage collector, whose passes take a tenth of the time."""

    def compile_extra(self, function: Callable[..., object]) -> NumbaObject:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_enabled:
                gc.enable()


class HelperCompiler(compiler.Compiler):
    """Compiles a function that only compiled code calls, to LLVM code and no further."""

    def compile_extra(self, function: Callable[..., object]) -> NumbaObject:
        self.state.library = _HelperLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


class _HelperLibrary(codegen.JITCodeLibrary):
    """A helper's own LLVM code, and the libraries that it calls."""

    def __init__(self, generator: NumbaObject, name: str) -> None:
        super().__init__(generator, name)
        self._code = self._final_module.clone()
        self._callees: list[NumbaObject] = []

    def add_linking_library(self, library: NumbaObject) -> None:
        self._callees.append(library)

    def add_llvm_module(self, module: NumbaObject) -> None:
        self._optimize_functions(module)
        self._code.link_in(module)

    def finalize(self) -> None:
        # Numba stores each function's environment in a common global, which must exist in memory.
        variables = [str(each) for each in self._code.global_variables if each.linkage.name == "common"]
        self._final_module.link_in(binding.parse_assembly("\n".join(variables)))
        self._finalize_final_module()

    def _get_module_for_linking(self) -> NumbaObject:
        if self._shared_module is None:
            module = self._code.clone()
            reached = self._reach({})
            helpers = [library for library in reached if isinstance(library, _HelperLibrary)]
            for library in helpers:
                module.link_in(library._code, preserve=True)
            # Last, since LLVM takes from Numba's own libraries only what the module calls by then.
            for library in reached:
                if library not in helpers:
                    module.link_in(library._get_module_for_linking(), preserve=True)
            for function in module.functions:
                if not function.is_declaration and function.linkage.name == "external":
                    function.linkage = "linkonce_odr"
            self._shared_module = module
        return self._shared_module

    def _reach(self, reached: dict[NumbaObject, None]) -> dict[NumbaObject, None]:
        """Add each library that this one calls, at any depth, to the ordered set `reached`."""
        for library in self._callees:
            if library not in reached:
                reached[library] = None
                if isinstance(library, _HelperLibrary):
                    library._reach(reached)
        return reached
