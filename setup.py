"""Packaging. In a checkout the files import each other by plain names, such as `import data`. The
installed copies say `from nanoslots import data`, so that they never meet a user's own data.py."""

import re
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent
COMMANDS = "launch train evaluate predict records".split()


def modules() -> set[str]:
    """The top-level files that the commands import, directly or not. Any other file here is the user's."""
    found, todo = set(COMMANDS), [*(ROOT / f"{name}.py" for name in COMMANDS), *ROOT.glob("plumbing/*.py")]
    todo += ROOT.glob("lab/*.py")
    while todo:
        for name in re.findall(r"^ *(?:import|from) (\w+)", todo.pop().read_text("utf-8"), flags=re.MULTILINE):
            if name not in found and (ROOT / f"{name}.py").exists():
                found.add(name)
                todo.append(ROOT / f"{name}.py")
    return found


def within_package(source: str) -> str:
    ours = "|".join(["baselines", "lab", "plumbing", *modules()])
    source = re.sub(rf"^( *)import ({ours})\b", r"\1from nanoslots import \2", source, flags=re.MULTILINE)
    return re.sub(rf"^( *)from ({ours})(?=[ .])", r"\1from nanoslots.\2", source, flags=re.MULTILINE)


class Build(build_py):
    def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
        found, ours = super().find_package_modules(package, package_dir), modules()
        return [entry for entry in found if package != "nanoslots" or entry[1] in ours]

    def run(self) -> None:
        super().run()
        for file in Path(self.build_lib).glob("nanoslots/**/*.py"):
            file.write_text(within_package(file.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    setup(cmdclass={"build_py": Build})
