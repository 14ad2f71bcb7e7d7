"""Clips become batches: their order, their frames, and how they are resized and mirrored."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from natsort import natsorted, ns

import data
import dinosaur
from tests.helpers.models import small_dinosaur
from tests.helpers.pictures import picture

SETTINGS = {"seed": 5, "init_from": None}


@pytest.mark.parametrize("flip, crop", [(True, False), (False, True)])
def test_flip_and_crop_reach_the_batches(encoder, flip, crop, tmp_path):
    picture(tmp_path / "x.jpg")
    model = small_dinosaur(encoder, flip=flip, crop=crop)
    batches = data.make_batches(model, [data.Clip({"video": tmp_path / "x.jpg"})], 8, SETTINGS, lambda _: [])
    assert (batches.flip, batches.crop, batches.seed) == (flip, crop, 5) and len(batches[0]["video"].unique(dim=0)) > 1


def test_crop_is_refused_for_clips_as_it_would_do_nothing(encoder):
    clips = [data.Clip({"video": np.zeros((2, 8, 8, 3), np.uint8)}, range(2))]
    with pytest.raises(ValueError, match="--crop works only on photo files"):
        data.make_batches(small_dinosaur(encoder, crop=True), clips, 2, SETTINGS, lambda _: [])


@pytest.mark.parametrize(
    "preset, kind, clips, length, photos, steps",
    [
        ("quick", "movi_e", 190, 24, 1520, 1600),
        ("quick", "npy", 5000, 24, 5000, 1600),
        ("quick", "npy", 20, 60, 1200, 800),  # 400 differ
        ("quick", "coco", 3000, 1, 3000, 2400),
        ("quick", "folder", 100, 1, 100, 200),
        ("quick", "folder", 1, 20_000, 1600, 2400),  # one long video is not a small data set
        ("gpu", "movi_e", 1400, 24, 14_000, 35_000),  # 11,200 differ
        ("gpu", "scenes", 1000, 24, 15_000, 25_000),
        ("paper", "movi_e", 190, 24, 1710, 500_000),
    ],
)
def test_dinosaurs_photos_and_steps_follow_the_size_of_the_data(preset, kind, clips, length, photos, steps):
    model = SimpleNamespace(config=dinosaur.preset(preset, kind), needs=["video"], temporal=False)
    found = [data.Clip({"video": [n]}, range(length)) for n in range(clips)]
    batches = data.make_batches(model, found, 1, SETTINGS, None)
    assert len(batches.clips) == photos and data.limited_steps(batches, vars(model.config)) == steps


def test_an_epoch_takes_every_clip_once_in_a_new_order(tmp_path):
    clips = []
    for i in range(7):  # a frame's value is 10 * clip + time
        np.save(
            tmp_path / f"{i}.npy", np.broadcast_to(np.uint8(10 * i + np.arange(4))[:, None, None, None], (4, 2, 2, 3))
        )
        clips.append(data.Clip({"video": tmp_path / f"{i}.npy"}, range(4)))
    batches = data.Batches(clips, ["video"], (2, 2), 7, frames=2)
    epochs = torch.stack([(batches[i]["video"][:, :, 0, 0, 0] * 255).round().int() for i in range(6)])
    assert all(sorted(epoch[:, 0] // 10) == list(range(7)) for epoch in epochs)
    assert not torch.equal(epochs[0] // 10, epochs[1] // 10)
    assert (epochs[..., 1] - epochs[..., 0] == 1).all() and (epochs[..., 0] % 10).unique().tolist() == [0, 1, 2]
    assert [clip.frames[0] for clip in data.as_photos([data.Clip({}, range(24))], 3)] == [4, 12, 20]


@pytest.mark.parametrize("length, gaps", [(9, {1, 2, 3}), (5, {1, 2}), (3, {1})])
def test_frames_lie_up_to_a_gap_apart_as_far_as_the_clip_allows(length, gaps, tmp_path):
    np.save(
        tmp_path / "x.npy", np.broadcast_to(np.arange(length, dtype=np.uint8)[:, None, None, None], (length, 2, 2, 3))
    )
    clips = [data.Clip({"video": tmp_path / "x.npy"}, range(length))]
    times = data.Batches(clips, ["video"], (2, 2), 99, frames=3, gap=3, packed=True)[0]["video"][:, :, 0, 0, 0].int()
    assert set(times.diff().ravel().tolist()) == gaps and not times.diff(n=2).any()
    assert (times.min(), times.max()) == (0, length - 1)


def test_batches_travel_as_bytes_and_mirror_together(tmp_path):
    ids = np.zeros((1, 4, 4, 1), np.int32)
    ids[..., 0, :], ids[:, 0, 1] = 156_000, 255
    np.save(tmp_path / "m.npy", ids)
    np.save(tmp_path / "v.npy", np.uint8(ids > 255).repeat(3, 3) * 255)
    clips = [data.Clip({"video": tmp_path / "v.npy", "motion": tmp_path / "m.npy"})]
    batch = data.Batches(clips, ["video", "motion"], (4, 4), 8, flip=True, packed=True)[0]
    assert {x.dtype for x in batch.values()} == {torch.uint8} and len(batch["motion"].unique(dim=0)) == 2
    assert torch.equal(data.unpack("video", batch["video"])[:, :, 0], batch["motion"].float())


def test_plane_finds_the_toy_blobs_that_move():
    found = wanted = both = 0
    for seed in range(8):
        clip = data.make_clip(seed)
        ours, true = data.off_plane_objects(clip["forward_flow"][5]) > 0, clip["moving"][5, ..., 0] > 0
        found, wanted, both = found + ours.sum(), wanted + true.sum(), both + (ours & true).sum()
    assert both > 0.97 * found and both > 0.95 * wanted


def test_flow_follows_resizing_and_mirroring(tmp_path):
    np.save(tmp_path / "flow.npy", np.broadcast_to([1.0, 4.0], (2, 16, 16, 2)))
    clip = data.Clip({"video": tmp_path / "flow.npy", "flow": tmp_path / "flow.npy"}, range(2))
    flow = data.Batches([clip], ["flow"], (32, 8), 8, frames=3, flip=True)[0]["flow"]
    assert flow.shape == (8, 3, 2, 32, 8) and flow[:, 0, :, 0, 0].unique(dim=0).tolist() == [[2, -2], [2, 2]]


def test_flow_is_scaled_along_the_side_that_it_runs_along():
    resized = data.resize("flow", torch.ones(1, 2, 8, 8), (4, 16))
    assert resized[0, :, 0, 0].tolist() == [0.5, 2]  # down, then right


def test_a_photo_may_have_its_truth_in_an_array(tmp_path):
    picture(tmp_path / "x.jpg", height=4, width=6)
    ids = np.arange(24).reshape(1, 4, 6)
    np.save(tmp_path / "x.npy", ids)
    clip = data.Clip({"video": tmp_path / "x.jpg", "truth": tmp_path / "x.npy"})
    assert clip.read("truth").tolist() == ids.tolist()


def test_files_are_listed_in_the_order_that_natsort_gives(tmp_path):
    rng = np.random.default_rng(0)
    for number in rng.choice(2000, 60, replace=False):
        start = rng.choice(["", "frame", "Frame", "take2_", "take10_"])
        (tmp_path / f"{start}{number}.png").touch()
    assert data.listing(tmp_path) == natsorted(tmp_path.iterdir(), key=lambda path: path.stem, alg=ns.IGNORECASE)
