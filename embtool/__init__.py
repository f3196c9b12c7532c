"""Load, shard, inspect, update, reshard and store TPU embedding tables.

The public API is what `embtool.api` lists, and docs/python.md describes it. It is imported on
first use, so that a command pays only for the modules that its own work needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

from embtool.version import __version__ as __version__

if TYPE_CHECKING:
    from embtool.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        api = importlib.import_module("embtool.api")
        if name != "__all__" and name not in api.__all__:
            raise AttributeError(f"module 'embtool' has no attribute {name!r}")
        return getattr(api, name)

    def __dir__() -> list[str]:
        return importlib.import_module("embtool.api").__all__
