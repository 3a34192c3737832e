"""Numba's compiler, with the repeated work taken out, so that a search compiles in a third of the time.

Most of the gain is in LLVM. Numba optimises each function with all that it calls, and makes machine code for
the lot. A helper five calls deep is then optimised six times, and only the last copy runs. Here a helper
waits as LLVM code until a kernel links it.
"""

import gc
from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Any, TypeAlias

from llvmlite import binding
from numba import types
from numba.core import codegen, compiler

# An object of Numba's compiler, which has no type annotations.
NumbaObject: TypeAlias = Any
# The passes that only closures, comprehensions and arithmetic on whole arrays need.
_ARRAY_PASSES = ("inline_closure_likes", "nopython_rewrites")
# The signatures of calls that Numba lowers directly, by function and argument types.
_built_in_signatures: dict[object, NumbaObject] = {}


class _Compiler(compiler.Compiler):
    def define_pipelines(self) -> list[NumbaObject]:
        self.state.typingctx = _TypingContext(self.state.typingctx)
        # Numba asks for the size of every variable, and LLVM parses a module to answer.
        self.state.targetctx.get_abi_sizeof = cache(self.state.targetctx.get_abi_sizeof)
        (pipeline,) = super().define_pipelines()
        has_closures = any(isinstance(constant, CodeType) for constant in self.state.func_id.code.co_consts)
        if not (self.state.flags.nrt or has_closures):
            pipeline.passes = [entry for entry in pipeline.passes if entry[0].name() not in _ARRAY_PASSES]
        return [pipeline]


class KernelCompiler(_Compiler):
    """Compiles a kernel without the garbage collector, whose passes would take a tenth of the time."""

    def compile_extra(self, function: Callable[..., object]) -> NumbaObject:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_enabled:
                gc.enable()


class HelperCompiler(_Compiler):
    """Compiles a function that only compiled code calls, to LLVM code and no further."""

    def compile_extra(self, function: Callable[..., object]) -> NumbaObject:
        generator, counts_references = self.state.targetctx.codegen(), self.state.flags.nrt
        self.state.library = _HelperLibrary(generator, function.__qualname__, counts_references)
        return super().compile_extra(function)


class _TypingContext:
    """Numba's typing context, which types each built-in call once, and no helper again for each constant."""

    def __init__(self, context: NumbaObject) -> None:
        self._context = context

    def __getattr__(self, name: str) -> NumbaObject:
        return getattr(self._context, name)

    def resolve_function_type(
        self, function: NumbaObject, arguments: tuple[types.Type, ...], keywords: dict[str, types.Type]
    ) -> NumbaObject:
        if isinstance(function, types.Dispatcher):
            arguments = tuple(map(types.unliteral, arguments))
        if keywords or not isinstance(function, types.Function):
            return self._context.resolve_function_type(function, arguments, keywords)
        call = (function, tuple(arguments))
        if call in _built_in_signatures:
            return _built_in_signatures[call]
        signature = self._context.resolve_function_type(function, arguments, keywords)
        # An overload has another key. It is compiled with its caller's options, so it is typed each time.
        if signature is not None and function.get_impl_key(signature) is function.typing_key:
            _built_in_signatures[call] = signature
        return signature


class _HelperLibrary(codegen.JITCodeLibrary):
    """A helper's own LLVM code, and the libraries that it calls."""

    def __init__(self, generator: NumbaObject, name: str, counts_references: bool) -> None:
        super().__init__(generator, name)
        self._counts_references = counts_references
        self._code = self._final_module.clone()
        self._callees: list[NumbaObject] = []
        self._shared_module: NumbaObject = None

    def add_linking_library(self, library: NumbaObject) -> None:
        self._callees.append(library)

    def add_llvm_module(self, module: NumbaObject) -> None:
        if self._counts_references:
            # This drops needless counts, which would keep the kernel's loops from being vectorised.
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
