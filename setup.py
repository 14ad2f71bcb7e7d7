"""Packaging. In a checkout the files import each other by plain names, such as `import data`. The
installed copies say `from nanoslots import data`, so that they never meet a user's own data.py."""

import re
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent


def within_package(source: str) -> str:
    ours = "|".join(["baselines", "plumbing", *(file.stem for file in ROOT.glob("*.py"))])
    source = re.sub(rf"^( *)import ({ours})\b", r"\1from nanoslots import \2", source, flags=re.MULTILINE)
    return re.sub(rf"^( *)from ({ours})\b", r"\1from nanoslots.\2", source, flags=re.MULTILINE)


class Build(build_py):
    def run(self) -> None:
        super().run()
        for file in Path(self.build_lib).glob("nanoslots/**/*.py"):
            file.write_text(within_package(file.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    setup(cmdclass={"build_py": Build})
