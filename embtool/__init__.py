"""Load, shard, inspect, update, reshard and store TPU embedding tables.

The public API is what `embtool.api` lists, and docs/reference/python.md describes it. Each name
is imported on first use, so that a program pays only for the modules that its own work needs.
"""

import ast
import functools
import importlib
import pkgutil
from typing import TYPE_CHECKING

from embtool.version import __version__ as __version__

if TYPE_CHECKING:
    from embtool.api import *  # noqa: F403
else:

    @functools.cache
    def _modules_by_name() -> dict[str, str]:
        statements = ast.parse(pkgutil.get_data(__name__, "api.py")).body
        imports = [item for item in statements if isinstance(item, ast.ImportFrom)]
        return {alias.name: item.module for item in imports for alias in item.names}

    def __getattr__(name: str) -> object:
        if name == "__all__":
            return __dir__()
        if name not in _modules_by_name():
            raise AttributeError(f"module 'embtool' has no attribute {name!r}")
        return getattr(importlib.import_module(_modules_by_name()[name]), name)

    def __dir__() -> list[str]:
        return sorted(_modules_by_name())
