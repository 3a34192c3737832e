"""The cache key of a compiled kernel: a digest of all the code and all the constants that it can reach.

Numba freezes globals into the machine code, but notices a change only to the kernel's own file. This key
follows each global that the bytecode loads, into any module. It describes the objects that are in memory,
which are what Numba compiles. So it is blind to paths, line numbers, comments and unrelated code, and a
file that is edited after its import cannot mislabel an entry.
"""

import dis
import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType, GenericAlias, ModuleType

import llvmlite
import numba
import numpy as np
from numba.extending import is_jitted

from redan.core.jit_struct import StructType

# Their objects are described by name, since their versions are part of the key.
_LIBRARIES = {"numba", "numpy", *sys.stdlib_module_names}
_SETTINGS_WITHOUT_EFFECT_ON_CODE = {"NUMBA_CACHE_DIR", "NUMBA_NUM_THREADS"}
_SCALARS = (type(None), type(Ellipsis), bool, int, float, complex, str, bytes, slice, range)

# What else decides how a function or class compiles: its options, and the overloads registered for it.
_dependencies: dict[object, list[object]] = defaultdict(list)


class UnknownDependency(Exception):
    """A kernel reaches an object whose changes the key would miss, so it must not be cached."""


def depend(subject: object, *dependencies: object) -> None:
    """Make `dependencies` part of the key of each kernel that reaches the function or class `subject`."""
    _dependencies[subject].extend(dependencies)


def digest(*roots: object) -> str:
    """The key of all that `roots` reach: kernels, their argument types, and plain values."""
    settings = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("NUMBA_") and name not in _SETTINGS_WITHOUT_EFFECT_ON_CODE
    }
    versions = (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__)
    description = "\n".join(_describe((versions, settings, roots), seen={}))
    return hashlib.sha256(description.encode()).hexdigest()


def _describe(value: object, seen: dict[object, int]) -> Iterator[str]:
    """Lines that differ for any two values that compile differently. `seen` numbers the definitions."""
    yield type(value).__name__
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield f"{value.dtype!r} {value.shape} {value.strides} {hashlib.sha256(value.tobytes()).hexdigest()}"
    elif isinstance(value, (*_SCALARS, np.dtype, GenericAlias)):
        yield repr(value)
    elif isinstance(value, tuple | list | set | frozenset | dict):
        yield from _describe_container(value, seen)
    elif isinstance(value, numba.types.Type):
        yield from _describe_argument_type(value, seen)
    elif isinstance(value, CodeType):
        yield from _describe_code(value, seen, docstring=None)
    elif name := _library_name(value):
        yield name
    elif not callable(value):
        raise UnknownDependency(repr(value))
    elif value in seen:
        yield f"definition {seen[value]}"
    else:
        seen[value] = len(seen)
        yield from _describe_definition(value, seen)
        yield from _describe(_dependencies.get(value), seen)


def _describe_container(
    container: tuple[object, ...] | list[object] | set[object] | frozenset[object] | dict[object, object],
    seen: dict[object, int],
) -> Iterator[str]:
    if hasattr(container, "_fields"):
        yield from _describe(type(container), seen)
    yield str(len(container))
    ordered = container if isinstance(container, tuple | list) else sorted(container, key=repr)
    for item in ordered:
        yield from _describe((item, container[item]) if isinstance(container, dict) else item, seen)


def _describe_argument_type(kind: numba.types.Type, seen: dict[object, int]) -> Iterator[str]:
    """A Numba type, with the named tuples inside it: their fields and overloads are not in its name."""
    if isinstance(kind, numba.types.Callable):
        raise UnknownDependency(str(kind))
    yield str(kind)
    if isinstance(kind, StructType):
        yield from _describe(kind.pointee, seen)
    if isinstance(kind, numba.types.BaseNamedTuple):
        yield from _describe(kind.instance_class, seen)
    if isinstance(kind, numba.types.BaseTuple):
        yield from _describe(kind.types, seen)
    elif isinstance(kind, numba.types.DictType):
        yield from _describe((kind.key_type, kind.value_type), seen)
    elif isinstance(kind, numba.types.Container):
        yield from _describe(kind.dtype, seen)


def _describe_definition(value: object, seen: dict[object, int]) -> Iterator[str]:
    if is_jitted(value):
        yield from _describe((value.py_func, value.targetoptions), seen)  # type: ignore[attr-defined]
    elif isinstance(value, FunctionType):
        yield f"{value.__module__}.{value.__qualname__}"
        yield from _describe_code(value.__code__, seen, docstring=value.__doc__)
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        yield from _describe((value.__defaults__, value.__kwdefaults__, closure), seen)
        yield from _describe(_globals_read(value), seen)
    elif isinstance(value, type) and hasattr(value, "_fields"):
        yield f"{value.__module__}.{value.__qualname__}"
        yield from _describe((value._fields, value._field_defaults), seen)  # type: ignore[attr-defined]
    elif value not in _dependencies:
        raise UnknownDependency(repr(value))


def _describe_code(code: CodeType, seen: dict[object, int], docstring: str | None) -> Iterator[str]:
    yield f"{code.co_code.hex()} {code.co_exceptiontable.hex()} {code.co_flags}"
    yield f"{code.co_argcount} {code.co_kwonlyargcount} {code.co_varnames} {code.co_freevars} {code.co_names}"
    constants = code.co_consts
    if docstring is not None and constants[:1] == (docstring,):
        constants = constants[1:]
    yield from _describe(constants, seen)


def _library_name(value: object) -> str | None:
    if isinstance(value, np.ufunc):
        return f"numpy.{value.__name__}"
    if isinstance(value, ModuleType):
        module = name = value.__name__
    elif not callable(value) or is_jitted(value) or value in _dependencies:
        return None
    else:
        module = getattr(value, "__module__", None) or ""
        name = f"{module}.{value.__qualname__}" if hasattr(value, "__qualname__") else ""
    return name if module.partition(".")[0] in _LIBRARIES else None


def _globals_read(function: FunctionType) -> dict[str, object]:
    """The globals that `function` loads. In place of one of Redan's modules, the attributes that it names."""
    loaded, mentioned = _names(function.__code__)
    found = {name: function.__globals__[name] for name in loaded & function.__globals__.keys()}
    for name, value in found.items():
        if isinstance(value, ModuleType) and not _library_name(value):
            found[name] = {attribute: vars(value)[attribute] for attribute in mentioned & vars(value).keys()}
    return found


@cache
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that `code` and the functions within it load, and every name that they mention."""
    loaded = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    mentioned = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            loaded |= _names(constant)[0]
            mentioned |= _names(constant)[1]
    return frozenset(loaded), frozenset(mentioned)
