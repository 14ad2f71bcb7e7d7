"""Run the commands briefly, and read what they leave."""

import csv
import json

import pytest

import evaluate
import predict
import train
from nanoslots import checkpoint
from nanoslots.training import command
from tests.helpers.project import SHIPPED

TINY = "--steps 2 --batch_size 2 --device cpu".split()


def fails(function, *arguments):
    """The one line with which a command gives up."""
    with pytest.raises(SystemExit) as stop:
        function(*arguments)
    assert stop.value.code.startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code


def scores(folder):
    return json.loads((folder / "metrics.json").read_text())


def score_folder(tmp_path, *flags):
    flags = [*flags, "--data", "folder", "--data_dir", tmp_path / "in", "--json", tmp_path / "r", "--overwrite"]
    evaluate.main([str(x) for x in (*flags, "--device", "cpu")])
    return json.loads((tmp_path / "r").read_text())["discovery"]


def report(tmp_path, *flags):
    evaluate.main([str(x) for x in (*flags, "--device", "cpu", "--overwrite", "--json", tmp_path / "report.json")])
    return next(iter(json.loads((tmp_path / "report.json").read_text()).values()))


FEW = dict(batch_size=2, device="cpu", train_samples=6, val_samples=1, eval_every=99)
LESSON = dict(model="slot_attention", height=16, width=16, frames=2, **FEW)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def segment(*arguments):
    predict.main([str(x) for x in (SHIPPED, *arguments, "--device", "cpu")])


def log(folder):
    with (folder / "log.csv").open() as file:
        return list(csv.DictReader(file))


def weights(folder):
    return checkpoint.load(folder)["weights"]


def settings_of(*flags):
    """What train.py makes of these flags."""
    assert isinstance(train.start, command.Command)
    return train.start.read(list(flags), dict(train.MODELS))[0]
