"""What no lesson needs: data sets, run folders, scoring, media files, and the lab.

Installed, this package also holds the project's top-level files, so that they never meet a user's own data.py.
In a clone they lie beside it under plain names, and `from nanoslots import train` gives that same module.
"""

import os
import re
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

# PyTorch's threads wait for each other after every operation. By default they spin while they wait, and beside a
# busy program that makes two threads far slower than one. This is read once, when torch is first imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

TOP_LEVEL = "motok dinosaur slot_attention data metrics train evaluate predict additions baselines".split()
IS_INSTALLED = Path(__file__).with_name("train.py").exists()
ROOT = Path(__file__).resolve().parents[0 if IS_INSTALLED else 1]


def packaged(source: str) -> str:
    """The code, with its imports of top-level files pointed into this package."""
    ours = "|".join(TOP_LEVEL)
    source = re.sub(rf"(?m)^import ({ours})$", r"from nanoslots import \1", source)
    return re.sub(rf"(?m)^from ({ours})(?=[ .])", r"from nanoslots.\1", source)


def is_ours(name: str) -> bool:
    """Does a plain `import name` find the clone's file? After `pip install -e .` it finds none, or the user's."""
    spec = PathFinder.find_spec(name)
    return bool(spec and spec.origin and ROOT in Path(spec.origin).resolve().parents[:2])


class FromClone(SourceFileLoader):
    """Imports `nanoslots.train` from a clone: as the plain `train` where that is ours, and else as if installed."""

    has_plain_names = all(map(is_ours, TOP_LEVEL))

    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        package, _, plain = name.partition(".")
        is_top_level = plain.partition(".")[0] in TOP_LEVEL
        if package != "nanoslots" or not plain or (cls.has_plain_names and not is_top_level):
            return None
        spec = PathFinder.find_spec(name, [str(ROOT)] if plain in TOP_LEVEL else path)
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def get_code(self, name: str) -> CodeType:
        if self.has_plain_names:  # a module that puts the plain one in its own place
            plain = name.removeprefix("nanoslots.")
            return compile(f"import sys, {plain}; sys.modules[__name__] = {plain}", self.path, "exec")
        return compile(packaged(self.get_source(name) or ""), self.path, "exec")


if not IS_INSTALLED:
    sys.meta_path.insert(0, FromClone)
