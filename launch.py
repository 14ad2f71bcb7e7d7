"""The installed commands: nanoslots-train, nanoslots-evaluate and nanoslots-predict.

The scripts import each other by plain names, such as `data`. Installed, they lie in a folder of
their own, which goes first on the path here, ahead of any other `data.py` or `evaluate` package.
"""

import importlib
import sys
from functools import partial
from pathlib import Path


def run(script: str) -> None:
    sys.path.insert(0, str(Path(__file__).parent))
    importlib.import_module(script).main()


train, evaluate, predict = (partial(run, script) for script in ("train", "evaluate", "predict"))
