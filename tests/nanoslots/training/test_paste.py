"""Pasted pictures."""

import numpy as np
import pytest
import torch

import train
from nanoslots import checkpoint, toy
from nanoslots.training import paste
from tests.helpers.commands import fails
from tests.helpers.pictures import picture
from tests.helpers.videos import write_video


def test_pasted_ids_say_whose_each_pixel_is():
    scenes = []
    for channel in range(3):  # a square of one pure colour on black
        rgb, foreground = np.zeros((56, 84, 3), np.uint8), torch.zeros(4, 6)
        rgb[14:42, 28:56, channel], foreground[1:3, 2:4] = 255, 1
        scenes.append(paste.cut(rgb, foreground))
    assert all(abs(np.count_nonzero(np.array(scene.things[0])[..., 3]) - 28**2) < 60 for scene in scenes)
    counts = []
    for seed in range(30):
        rgb, ids = map(np.array, paste.pasted(np.random.default_rng(seed), [scenes, []], (56, 84)))
        assert ((rgb.max(2) > 127) == (ids > 0)).mean() > 0.95
        large = [i for i in np.unique(ids)[1:] if (ids == i).sum() > 40]
        assert all(np.bincount(rgb[ids == i].argmax(1)).max() > 0.85 * (ids == i).sum() for i in large)
        counts.append(len(large))
    assert max(counts) >= 4 and min(counts) <= 1


@pytest.fixture
def lone_squares(tmp_path):
    """Each clip to train on has one moving square. Those to score have two, which touch."""
    colours, rng = np.uint8([[255, 0, 0], [0, 255, 0], [0, 0, 255], [255, 255, 0]]), np.random.default_rng(0)
    for n in range(32):
        rgb, ids = np.zeros((2, 32, 32, 3), np.uint8), np.zeros((2, 32, 32), np.uint8)
        y, x = 4 * rng.integers(1, 5), 4 * rng.integers(1, 5) if n < 16 else 4
        for i in range(1 if n < 16 else 2):
            square = slice(None), slice(y, y + 12), slice(x + 12 * i, x + 12 * i + 12)
            rgb[square], ids[square] = colours[(n + i) % 4], i + 1
        (folder := tmp_path / "data" / ("train" if n < 16 else "val") / str(n)).mkdir(parents=True)
        np.save(folder / "rgb", rgb)
        np.save(folder / ("estimated" if n < 16 else "segment"), ids)
    return tmp_path / "data"


def test_pasting_teaches_what_lone_objects_cannot(lone_squares, fine_encoder, tmp_path):
    flags = dict(model="common_fate", data="npy", data_dir=lone_squares, encoder=fine_encoder, motion="files")
    flags |= dict(height=32, width=32, dim=32, regroup=True, frames=1, vit_every=1, refine=0, locality=1, device="cpu")
    flags |= dict(steps=150, lr=5e-3, eval_every=999, save_every=999)
    plain, pasted = (train.fit(**flags, paste=n, out=tmp_path / str(n)) for n in (0, 200))
    assert pasted["mbo"] > max(80, plain["mbo"] + 5)
    (tmp_path / "none").mkdir()
    with pytest.raises(ValueError, match="holds no photo"):
        train.fit(**flags, paste=9, photos=tmp_path / "none", out=tmp_path / "x")


def test_a_short_run_on_footage_pastes_few_pictures_and_goes_on(run, encoder, tmp_path, capsys):
    picture(tmp_path / "photos/a.jpg")
    (tmp_path / "photos/b.jpg").write_text("no photo")
    assert "--photos goes with" in fails(train.main, ["--photos", str(tmp_path)])
    write_video(tmp_path / "c.mp4", toy.make_clip(0)["rgb"][:4])
    flags = "--model common_fate --data folder --height 64 --width 64 --frames 3".split()
    folder = run(*flags, "--data_dir", tmp_path / "c.mp4", "--encoder", encoder, "--photos", tmp_path / "photos")
    assert "b.jpg" in capsys.readouterr().out
    train.main(["--resume", str(folder), "--steps", "3"])
    assert checkpoint.load(folder)["frames"] == 4
