"""The wheel's one build step: it copies the top-level files into the package, and points their imports there."""

import re
import shutil
from pathlib import Path

from setuptools.command.build_py import build_py

TOP_LEVEL = "motok dinosaur slot_attention data metrics train evaluate predict additions baselines".split()


class Build(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        package, ours = Path(self.build_lib, "nanoslots"), "|".join(TOP_LEVEL)
        patterns = [f"{name}{ending}" for name in TOP_LEVEL for ending in (".py", "/*.py")]
        for pattern in [*patterns, "checkpoints/*.pt"]:
            for file in Path().glob(pattern):
                (package / file).parent.mkdir(exist_ok=True)
                shutil.copy(file, package / file)
        for file in package.rglob("*.py"):
            text = re.sub(rf"(?m)^import ({ours})$", r"from nanoslots import \1", file.read_text("utf-8"))
            file.write_text(re.sub(rf"(?m)^from ({ours})(?=[ .])", r"from nanoslots.\1", text), "utf-8")
