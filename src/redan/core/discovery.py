"""Plugin discovery: collecting what a package's modules declare, so that no list has to name a new one."""

import importlib
import pkgutil
from functools import cache
from typing import Any


@cache
def discover(package: str, name: str, *, subpackages: bool = True) -> tuple[Any, ...]:
    """The items of every list called `name` in the package's modules, all of which this imports."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
    modules = [importlib.import_module(module.name) for module in found if subpackages or not module.ispkg]
    return tuple(item for module in modules for item in getattr(module, name, ()))
