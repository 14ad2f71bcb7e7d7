"""What no lesson needs: data sets, run folders, scoring, media files, and the lab.

Installed, this package also holds the project's top-level files, so that they never meet a user's own data.py.
In a clone they lie beside it under plain names, and `from nanoslots import train` gives that same module.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

# PyTorch's threads wait for each other after every operation. By default they spin while they wait, and beside a
# busy program that makes two threads far slower than one. This is read once, when torch is first imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

IS_INSTALLED = Path(__file__).with_name("train.py").exists()
ROOT = Path(__file__).parent if IS_INSTALLED else Path(__file__).parent.parent


class PlainNames:
    """In a clone, this makes Python import `nanoslots.train` as `train`."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        top = name.removeprefix("nanoslots.").partition(".")[0]
        if name.startswith("nanoslots.") and (top in ("additions", "baselines") or (ROOT / f"{top}.py").is_file()):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(module.__name__.partition(".")[2])


if not IS_INSTALLED:
    sys.path.insert(0, str(ROOT))  # after `pip install -e .` too, ahead of any other `data` or `evaluate`
    sys.meta_path.insert(0, PlainNames())
