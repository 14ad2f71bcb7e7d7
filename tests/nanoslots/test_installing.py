"""Installing and importing the package."""

import importlib
import os
import re
import subprocess
import sys

import pytest

from tests.helpers.commands import TINY, scores
from tests.helpers.project import ROOT, copy_project

USER = """
import importlib, multiprocessing, pkgutil
import nanoslots
from nanoslots import predict, train
import metrics, data

if __name__ == "__main__":
    for module in pkgutil.walk_packages(nanoslots.__path__, "nanoslots."):
        importlib.import_module(module.name)
    assert metrics.MINE and data.MINE
    multiprocessing.set_start_method("spawn")  # as on macOS and Windows: a loader imports everything anew
    train.fit(steps=1, batch_size=2, train_samples=2, val_samples=1, workers=1, device="cpu", out="fitted")
    assert predict.find("fitted/masks.png", "checkpoints/motok.pt", device="cpu").ids.any()
"""


def test_installed_from_a_wheel_beside_a_users_own_modules(tmp_path):
    copy_project(tmp_path / "source")
    (tmp_path / "source/my_notes.py").touch()
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", tmp_path / "source"], check=True)  # it builds a wheel
    assert not (tmp_path / "site/data.py").exists() and (tmp_path / "site/nanoslots/checkpoints/video.pt").exists()
    shipped = {file.name for file in (tmp_path / "site/nanoslots").glob("*.py")}
    assert shipped.isdisjoint({"my_notes.py", "setup.py"}) and {"toy.py", "motok.py", "data.py"} <= shipped
    for name, text in {"data": "MINE = True", "metrics": "MINE = True", "user": USER}.items():
        (tmp_path / f"{name}.py").write_text(text)
    paths = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(tmp_path / "site")])}
    subprocess.run([sys.executable, "user.py"], cwd=tmp_path, env=paths, check=True)
    (command,) = (tmp_path / "site").glob("*/nanoslots-train*")
    subprocess.run([command, *TINY, "--train_samples", "2", "--val_samples", "1"], cwd=tmp_path, env=paths, check=True)
    assert scores(tmp_path / "runs/motok_toy")["protocol"]["samples"] == 1


EDITABLE = """
import importlib.machinery, pkgutil, sys

class Editable:  # what `pip install -e .` adds: it finds the package, and nothing that lies beside it
    def find_spec(name, *_):
        return importlib.machinery.PathFinder.find_spec(name, [sys.argv[1]]) if name == "nanoslots" else None

sys.meta_path.append(Editable)
import nanoslots
from nanoslots import train
import data

for module in pkgutil.walk_packages(nanoslots.__path__, "nanoslots."):
    importlib.import_module(module.name)
assert data.MINE and train.data.Clip
train.fit(steps=1, batch_size=2, train_samples=2, val_samples=1, device="cpu", out="fitted")
nanoslots.checkpoint.load_model("fitted")
"""


def test_installed_as_editable_beside_a_users_own_data_py(tmp_path):
    (tmp_path / "data.py").write_text("MINE = True")
    (tmp_path / "user.py").write_text(EDITABLE)
    env = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([sys.executable, "user.py", ROOT], cwd=tmp_path, env=env, check=True)


def test_a_file_is_one_module_however_it_is_reached():
    for name in "train", "motok", "baselines.savi", "additions.motok_plus":
        assert importlib.import_module(f"nanoslots.{name}") is importlib.import_module(name)


@pytest.mark.parametrize("script", ["train", "evaluate", "predict"])
def test_threads_are_told_how_to_wait_before_torch_is_imported(script):
    watch = "lambda event, x: event == 'import' and x[0] == 'torch' and sys.exit(print(os.getenv('OMP_WAIT_POLICY')))"
    unset = {name: x for name, x in os.environ.items() if name != "OMP_WAIT_POLICY"}
    command = [sys.executable, "-c", f"import os, sys; sys.addaudithook({watch}); import {script}"]
    assert subprocess.check_output(command, cwd=ROOT, env=unset, text=True).strip() == "PASSIVE"


def test_after_the_readmes_install_line_a_script_elsewhere_gets_the_students_edits(tmp_path):
    """The script lies beside the clone, whose folder has the package's name. That must not confuse Python."""
    copy_project(tmp_path / "nanoslots")
    flags = re.search(r"(?m)^pip install (.*)$", (ROOT / "README.md").read_text("utf-8"))[1].split()
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", *flags], cwd=tmp_path / "nanoslots", check=True)
    with (tmp_path / "nanoslots/motok.py").open("a") as file:
        file.write("EDITED = True\n")
    script = "import site, sys; installed = sys.path[1:]; site.addsitedir('site'); "
    script += "sys.path.sort(key=lambda place: place in installed); "  # the tests' own Python may have a copy
    script += "from nanoslots import motok, train; assert motok.EDITED and train.MODELS['motok'] is motok"
    subprocess.run([sys.executable, "-E", "-c", script], cwd=tmp_path, check=True)
