"""What the files at the top level share, and no lesson needs."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def moved(module: str, homes: dict[str, str]) -> Callable[[str], Any]:
    """A module's `__getattr__`, through which programs still reach its released names that now live elsewhere.

    `homes` has, for each other module, the names that went there.
    """

    def find(name: str) -> Any:
        package = __name__.removesuffix("plumbing")  # "nanoslots." once installed
        for home, names in homes.items():
            if name in names.split():
                return getattr(import_module(package + home), name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find
