"""The wheel's one build step: it copies the top-level files into the package, and points their imports there."""

import runpy
import shutil
from pathlib import Path

from setuptools.command.build_py import build_py


class Build(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        package, ours = Path(self.build_lib, "nanoslots"), runpy.run_path("nanoslots/__init__.py")
        patterns = [f"{name}{ending}" for name in ours["TOP_LEVEL"] for ending in (".py", "/*.py")]
        for pattern in [*patterns, "checkpoints/*.pt"]:
            for file in Path().glob(pattern):
                (package / file).parent.mkdir(exist_ok=True)
                shutil.copy(file, package / file)
        for file in package.rglob("*.py"):
            file.write_text(ours["packaged"](file.read_text("utf-8")), "utf-8")
