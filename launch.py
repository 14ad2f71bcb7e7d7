"""The installed commands: nanoslots-train, nanoslots-evaluate, nanoslots-predict and nanoslots-compare.

After `pip install -e .` the scripts are the checkout's own, which import each other by plain names.
So their folder goes first on the path here, ahead of any other `data.py` or `evaluate` package.
"""

import importlib
import sys
from functools import partial
from pathlib import Path


def run(script: str) -> None:
    sys.path.insert(0, str(Path(__file__).parent))
    importlib.import_module(script).main()


train, evaluate, predict, compare = (partial(run, script) for script in ("train", "evaluate", "predict", "records"))
