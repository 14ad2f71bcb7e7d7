"""From flags and presets to each run's settings."""

import csv
import io
import shutil
from dataclasses import asdict

import numpy as np
import pytest
import torch

import train
from data import InputError
from nanoslots import checkpoint, cli, prepare, records
from nanoslots.datasets.source import subset
from tests.helpers.commands import fails, scores, settings_of
from tests.helpers.pictures import picture

SHORT_LESSON = dict(model="slot_attention", steps=2, batch_size=2, train_samples=2, val_samples=1, device="cpu")


def test_seeds_train_apart_go_on_and_are_averaged(tmp_path, capsys):
    found = train.fit(**SHORT_LESSON, seeds=[0, 3], out=tmp_path / "a")
    assert found["seed3"] == train.fit(**SHORT_LESSON, seed=3, out=tmp_path / "b", lr=1e-3) != found["seed0"]
    assert "would count twice" in fails(records.main, [str(tmp_path / "a"), str(tmp_path / "b")])
    train.fit(**SHORT_LESSON, lr=0.01, out=tmp_path / "c")
    capsys.readouterr()
    records.main([str(tmp_path / "a"), str(tmp_path / "c"), "--format", "csv", "--out", str(tmp_path / "p.png")])
    both, one = csv.DictReader(io.StringIO(capsys.readouterr().out))
    values = [x["mbo"] for x in found.values()]
    assert (both["lr"], both["seeds"], one["lr"], one["seeds"], one["mbo_std"]) == ("0.001", "2", "0.01", "1", "")
    assert [float(both["mbo_mean"]), float(both["mbo_std"])] == pytest.approx(
        [np.mean(values), np.std(values, ddof=1)], abs=0.006
    )
    assert (tmp_path / "p.png").exists()

    shutil.rmtree(tmp_path / "a/seed3")
    train.main(["--resume", str(tmp_path / "a"), "--seeds", "0", "3"])  # the missing seed gets the other's recipe
    assert scores(tmp_path / "a/seed3") == found["seed3"]
    shutil.rmtree(tmp_path / "a/seed0")
    with pytest.raises(ValueError, match="was started with --lr"):
        train.fit(**SHORT_LESSON, seeds=[0, 3], out=tmp_path / "a", resume=True, lr=0.5)
    assert not (tmp_path / "a/seed0").exists()
    train.fit(**SHORT_LESSON, seeds=[0, 3], out=tmp_path / "a", resume=True)
    assert scores(tmp_path / "a/seed0") == found["seed0"]
    assert scores(tmp_path / "a/seed3") == found["seed3"]
    assert "each seed once" in fails(train.main, ["--seeds", "1", "1"])


@pytest.mark.parametrize(
    "flags, model", [("--centroids", "motok"), ("--no-guide", "motok"), ("--model dinosaur --top_k=3", "dinosaur")]
)
def test_a_plus_flag_under_a_papers_name_gets_a_line_that_names_its_model(flags, model):
    assert f"--model {model}_plus" in fails(train.main, flags.split())


@pytest.mark.parametrize("model", train.MODELS)
def test_every_preset_of_every_data_set_passes_its_own_flags(model):
    for name in prepare.DATASETS:
        steps = []
        for preset in ("quick", "gpu"):
            config = train.MODELS[model].preset(preset, name)
            argv = train.as_flags(asdict(config) | dict(model=model, data=name, preset=preset))
            settings = settings_of(*argv)
            steps.append(settings["steps"])
        assert steps[1] > 5 * steps[0]
    assert sum(prepare.DATASETS["movi_e"].gpu) * (8e6 + 7.9e6 + 6 * 2 * 0.2e6) < 30e9  # shards, arrays, features


def test_quick_is_the_default_on_a_gpu_too(monkeypatch, tmp_path, capsys):
    class Reached(Exception):
        pass

    def stop(settings, *_):
        raise Reached(settings)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(train, "pick_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(train, "make_model", stop)  # before anything is put on the card
    with pytest.raises(Reached) as reached:
        train.fit(data="movi_e", data_url="http://127.0.0.1:9", precision="float32", out=tmp_path)
    (settings,) = reached.value.args
    assert "device cuda" in capsys.readouterr().out
    assert (settings["preset"], settings["train_samples"]) == ("quick", 190)
    assert settings["steps"] == train.MODELS["motok"].preset("quick", "movi_e").steps


@pytest.mark.parametrize("seeds", [3, [], [-1], [0.5], "0 1"])
def test_seeds_that_are_no_list_of_seeds_get_one_line(seeds, tmp_path):
    with pytest.raises(InputError, match="seeds"):
        train.fit(**SHORT_LESSON, seeds=seeds, out=tmp_path)


def test_a_setting_may_be_negative_only_where_that_has_a_meaning(student):
    student(("    clip: float", "    offset: float = 0.0  # of mine\n    shift: int = -1  # too\n    clip: float"))
    for model, name in ("common_fate", "photo_bias"), ("mine", "offset"), ("mine", "shift"):
        settings = settings_of(*["--model", model, f"--{name}", "-2"])
        assert settings[name] == -2


@pytest.mark.parametrize("model", train.MODELS)
def test_no_other_setting_of_ours_may_be_negative(model):
    settings = asdict(train.Flags(eval_every=1, val_samples=1)) | asdict(train.MODELS[model].preset("quick", "toy"))
    for name in settings.keys() - {"photo_bias"}:
        if type(settings[name]) in (int, float):
            with pytest.raises(ValueError, match=f"--{name}"):
                found = settings_of(*[f"--model={model}", f"--{name}=-1"])
                cli.fill(train.MODELS[model].Config, found)


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_run_on_a_folder_of_the_subsets_photos_is_never_scored_on_them(tmp_path, run, is_listed):
    number = subset("coco")["train" if is_listed else "val"][0]
    picture(tmp_path / "photos" / f"{number:012}.jpg")
    out = run("--model", "slot_attention", "--data", "folder", "--data_dir", tmp_path / "photos")
    assert checkpoint.load(out)["settings"]["skip_seen"] == is_listed
