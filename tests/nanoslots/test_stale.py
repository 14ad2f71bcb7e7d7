"""An edit to the code behind a cached file shows in the next run. A comment costs nothing."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import data
import dinosaur
import train
from nanoslots import cache, motion
from nanoslots.datasets import rendered
from tests.helpers.commands import weights
from tests.helpers.pictures import loaded, picture, write_clip
from tests.helpers.project import ROOT

BRIEF = dict(steps=1, warmup=0, batch_size=2, train_samples=2, val_samples=1, height=32, width=32, device="cpu")


def stored(cache_dir):
    """Each cached array or picture, with the time at which it was written. Labels do not depend on a student's code."""
    files = [file for file in cache_dir.rglob("*") if file.suffix in (".npy", ".png") and "labels" not in file.parts]
    return {file: file.stat().st_mtime_ns for file in files}


def changed(function, change):
    return lambda *arguments, **keywords: change(function(*arguments, **keywords))


# What to train on, and an edit: a name in a module or class, and its new value.
EDITS = {
    "toy clips": (dict(), data, "paint", changed(data.paint, lambda rgb: rgb // 2)),
    "solids": (dict(data="shapes"), rendered, "FOCAL", 2.0),
    "motion masks": (dict(), data, "TOLERANCE", 1.5),
    "the package's motion masks": (dict(motion="flow"), motion, "TOLERANCE", 1.5),
    "motion masks of footage": (dict(data="folder"), motion, "largest_first", lambda parts: np.uint8(0 * parts)),
    "photos": (dict(model="slot_attention", data="folder"), data, "to_rgb", lambda x: x.convert("L").convert("RGB")),
    "features": (dict(model="dinosaur"), dinosaur.ViT, "embed", changed(dinosaur.ViT.embed, lambda x: 1.1 * x)),
    "what features are made from": (dict(model="dinosaur"), data, "paint", changed(data.paint, lambda rgb: rgb // 2)),
}


@pytest.mark.parametrize("flags, place, name, value", EDITS.values(), ids=EDITS)
def test_an_edit_shows_and_the_outdated_files_go(flags, place, name, value, encoder, monkeypatch, tmp_path):
    flags = BRIEF | flags | (dict(encoder=encoder) if flags.get("model") == "dinosaur" else {})
    if flags.get("data") == "folder":
        write_clip(tmp_path / "in/images/c", tmp_path / "in/masks/c", 0)
        flags["data_dir"] = tmp_path / "in"

    def outcome(out, cache_dir="cache"):
        train.fit(**flags, out=tmp_path / out, cache_dir=tmp_path / cache_dir)
        return [x.tolist() for x in weights(tmp_path / out).values()]

    before = outcome("before")
    files = stored(tmp_path / "cache")
    assert outcome("again") == before and stored(tmp_path / "cache") == files
    monkeypatch.setattr(place, name, value)
    assert outcome("after") == outcome("from nothing", "empty") != before
    assert len(stored(tmp_path / "cache")) == len(files)


def test_an_edit_that_shows_only_on_the_runs_own_photos_is_found(encoder, monkeypatch, tmp_path):
    """No fixed test picture could have this colour by chance."""
    for n in range(2):
        picture(tmp_path / f"in/{n}.png").point(lambda _: 77).save(tmp_path / f"in/{n}.png")
    flags = BRIEF | dict(model="dinosaur", encoder=encoder, data="folder", data_dir=tmp_path / "in")
    train.fit(**flags, out=tmp_path / "before")
    encode = dinosaur.Dinosaur.encode
    monkeypatch.setattr(dinosaur.Dinosaur, "encode", lambda self, x: encode(self, x * (x != 77 / 255).any()))
    train.fit(**flags, out=tmp_path / "after")
    assert not torch.equal(*(weights(tmp_path / name)["decoder.table"] for name in ("before", "after")))


def test_the_features_of_two_settings_are_both_kept(encoder, tmp_path):
    flags = BRIEF | dict(model="dinosaur", encoder=encoder, cache_dir=tmp_path / "cache", overwrite=True, out=tmp_path)
    flags["photo_count"] = 0
    for final_norm in True, False:
        train.fit(**flags, final_norm=final_norm)
    files = stored(tmp_path / "cache")
    for final_norm in True, False:
        train.fit(**flags, final_norm=final_norm, dim=16)
    assert stored(tmp_path / "cache") == files and len(list(tmp_path.glob("cache/features/*/*.npy"))) == 6


HOLDS_THE_CACHE = """
import pathlib, sys
from nanoslots import cache
cache.is_only_user(pathlib.Path(sys.argv[1]))
print(flush=True)
input()
"""


def test_files_that_another_run_may_be_reading_stay_until_it_has_ended(monkeypatch, tmp_path):
    (old,) = loaded("toy", "train", None, tmp_path, 1)
    command = [sys.executable, "-c", HOLDS_THE_CACHE, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        monkeypatch.setattr(data, "paint", changed(data.paint, lambda rgb: rgb // 2))
        (new,) = loaded("toy", "train", None, tmp_path, 1)
        assert old.read("video").max() > 0.5 > new.read("video").max()
        other.kill()
    assert loaded("toy", "train", None, tmp_path, 1)[0].files == new.files and not old.files["video"].exists()


def test_after_an_edit_to_a_file_many_samples_are_checked_and_one_stale_one_is_enough(monkeypatch, tmp_path):
    made = []
    jobs = [([n], lambda n=n: made.append(n) or [np.full((2, 2), n)]) for n in range(20)]
    paths = list(map(cache.filled, cache.checked_stacks(tmp_path, "kind", jobs), jobs))
    for stamp, count in (cache.STAMP, 2), (".checked_a_comment", 20), (".checked_a_comment", 2):
        monkeypatch.setattr(cache, "STAMP", stamp)
        made.clear()
        assert cache.checked_stacks(tmp_path, "kind", jobs) == paths and len(made) == count
    monkeypatch.setattr(cache, "STAMP", ".checked_an_edit")
    jobs[4] = [4], lambda: [np.zeros((2, 2))]
    assert not any(path.exists() for path in cache.checked_stacks(tmp_path, "kind", jobs) + paths)


def test_an_edit_is_found_in_a_clip_that_starts_still(tmp_path):
    masks = np.zeros((40, 2, 2), np.uint8)
    masks[30:] = 1
    job = ["clip"], lambda: masks
    cache.filled(*cache.checked_stacks(tmp_path, "kind", [job]), job)
    masks[30:] = 0
    assert not cache.checked_stacks(tmp_path, "kind", [job])[0].exists()


@pytest.mark.parametrize(
    "kind, total",
    [
        ("toy", 16574513),
        ("shapes", 13481669),
        ("scenes", 60518098),
        ("scenes_wild", 13950950),
        ("scenes_track", 6638843),
    ],
)
def test_a_built_in_clip_depends_on_its_seed_alone(kind, total):
    """These sums are of the clips behind docs/results.md. Another CPU may round a few pixels differently."""
    assert rendered.KINDS[kind][0](3)["rgb"].sum(dtype=int) == pytest.approx(total, rel=2e-4)
