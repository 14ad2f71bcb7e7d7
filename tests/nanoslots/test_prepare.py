"""From a data set's name to its clips."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import data
import dinosaur
import motok
import train
from nanoslots import prepare, toy
from tests.helpers.commands import LESSON, fails
from tests.helpers.pictures import picture
from tests.helpers.project import IN_CLONE


def test_a_data_set_is_one_function_and_one_line(monkeypatch, tmp_path):
    picture(tmp_path / "a.png")
    entry = prepare.DataSet(lambda source, wanted: [data.Clip({"video": source.root / "a.png"})])
    monkeypatch.setitem(prepare.DATASETS, "mine", entry)
    assert "no score" in train.fit(**LESSON, steps=1, data="mine", data_dir=tmp_path, out=tmp_path / "run")["note"]


def test_paper_says_what_it_costs_before_it_downloads(server, tmp_path, capsys):
    with pytest.raises(ConnectionError):
        train.fit(data="movi_e", preset="paper", device="cpu", data_url=server.url, out=tmp_path / "run")
    said = capsys.readouterr().out
    assert all(
        fact in said for fact in ["76,000 steps", "80 GB to download", "150 GB of disk", "106 GB more", "--preset gpu"]
    )


@pytest.mark.parametrize("flag, value", [("--refine", 20000), ("--height", 40000), ("--slots", 256)])
def test_a_size_that_cannot_fit_is_refused(run, flag, value):
    assert f"{flag} can be" in fails(run, flag, value)


def test_the_estimate_of_dinosaurs_features_is_that_of_the_papers_sizes():
    config = dinosaur.preset("paper", "movi_e")
    frame = (config.height // 8) * (config.width // 8) * 768 * 2  # bytes: ViT-B/8, in half precision
    size = 9750 * config.frames * frame * (1 + config.flip)
    assert f"{size / 1e9:.0f} GB more" in prepare.cost(prepare.Source("movi_e"), config.steps)


NO_MAIN_GUARD = """
import os, runpy, sys
from nanoslots import prepare, workers

print("the script runs")
workers.MANY, os.cpu_count = 3, lambda: 2
started = workers.started
workers.started = lambda loader: print(loader.num_workers, "workers") or started(loader)
sys.argv = "toy toy d --train 3 --val 1".split()
runpy.run_module("nanoslots.toy", run_name="__main__", alter_sys=True)
wanted = prepare.DataRequest("train", None, ["motion"], (64, 64), "plane")
for clip in prepare.load(prepare.Source("npy", "d", cache_dir="cache"), wanted):
    print(clip.name, clip.files["motion"])
"""


def test_clips_are_drawn_and_prepared_on_every_core(tmp_path):
    (tmp_path / "script.py").write_text(NO_MAIN_GUARD)
    command, env = [sys.executable, "script.py"], os.environ | IN_CLONE
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, errors="replace")
    assert (done.stdout.count("the script runs"), done.stdout.count("2 workers")) == (1, 2), done.stderr
    for seed, line in enumerate(done.stdout.splitlines()[-3:]):
        name, file = line.split(" ", 1)
        expected = [data.off_plane_objects(flow) for flow in toy.make_clip(seed)["forward_flow"]]
        assert name == str(seed) and np.array_equal(np.load(tmp_path / file), expected)


def test_a_share_of_the_clips_keeps_its_motion_masks():
    model = motok.MoTok(motok.preset("quick", "toy"))

    def masks(share):
        clips = prepare.clips(prepare.Source(train_samples=4, motion_share=share), "train", model)
        return [clip.read("motion", (32, 32)) for clip in clips]

    whole, few = masks(1), masks(0.5)
    assert all(x.any() for x in whole)
    assert all(a.equal(b) for a, b in zip(whole[:2], few[:2], strict=True))
    assert all(x.shape == whole[0].shape and not x.any() for x in few[2:])


@pytest.mark.parametrize("flags", ["--motion_share 0", "--motion_share 10", "--motion_share 0.5 --motion none"])
def test_a_share_that_means_nothing_is_refused(flags, tmp_path):
    with pytest.raises(SystemExit, match="--motion_share"):
        train.main([*flags.split(), "--train_samples", "2", "--steps", "1", "--out", str(tmp_path / "run")])


def test_clips_without_motion_masks_stay_small_for_the_loaders():
    model = motok.MoTok(motok.preset("quick", "toy"))
    *_, last = prepare.clips(prepare.Source(train_samples=2, motion_share=0.5), "train", model)
    assert len(pickle.dumps(last)) < 2000 and last.read("motion").shape == (12, 64, 64)
