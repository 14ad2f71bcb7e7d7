"""Clips become batches: their order, their frames, and how they are resized and mirrored."""

import numpy as np
import pytest
import torch
from PIL import Image

import data
from tests.helpers.models import small_dinosaur
from tests.helpers.pictures import picture

SETTINGS = {"seed": 5, "init_from": None}


@pytest.mark.parametrize("flip, crop", [(True, False), (False, True)])
def test_flip_and_crop_reach_the_batches(encoder, flip, crop, tmp_path):
    picture(tmp_path / "x.jpg")
    model = small_dinosaur(encoder, flip=flip, crop=crop, photo_count=0)
    batches = data.make_batches(model, [data.Clip({"video": tmp_path / "x.jpg"})], 8, SETTINGS, lambda _: [])
    assert (batches.flip, batches.crop, batches.seed) == (flip, crop, 5) and len(batches[0]["video"].unique(dim=0)) > 1


def test_crop_is_refused_for_clips_as_it_would_do_nothing(encoder):
    clips = [data.Clip({"video": np.zeros((2, 8, 8, 3), np.uint8)}, range(2))]
    with pytest.raises(ValueError, match="--crop works only on photo files"):
        data.make_batches(small_dinosaur(encoder, crop=True), clips, 2, SETTINGS, lambda _: [])


@pytest.mark.parametrize(
    "clips, length, frames, total, whole, windows, different",
    [
        (190, 24, 2, 1600, 1520, 0, 1520),  # MOVi's quick slice
        (190, 24, 2, 0, 380, 0, 380),
        (5000, 24, 2, 1600, 10_000, 0, 10_000),
        (3000, 1, 1, 1600, 3000, 0, 3000),
        (400, 1, 9, 1600, 400, 1200, 400),
        (2, 1, 1, 1600, 2, 30, 2),
        (20, 60, 2, 1600, 1200, 0, 400),
        (1, 20_000, 32, 1600, 1600, 0, 1600),  # one long video is not a small data set
    ],
)
def test_few_clips_give_more_photos_each(clips, length, frames, total, whole, windows, different):
    photos = data.enough_photos([data.Clip({"video": [n]}, range(length)) for n in range(clips)], frames, total)
    assert len({(photo.files["video"][0], photo.frames, photo.window) for photo in photos}) == len(photos)
    assert sum(photo.window > 0 for photo in photos) == windows == len(photos) - whole
    assert data.different_photos(photos) == different


@pytest.mark.parametrize("is_file", [True, False])
def test_a_window_is_an_enlarged_part_of_the_frame_and_its_labels_agree(is_file, tmp_path):
    y, x = np.mgrid[:120, :120].astype(np.uint8)
    files = {"video": np.dstack([2 * y, 2 * x, 0 * x])[None], "truth": x[None]}  # a pixel's colour is its place
    if is_file:
        for name, array in files.items():
            files[name] = tmp_path / f"{name}.png"
            Image.fromarray(array[0]).save(files[name])
    corners = set()
    for window in range(1, 17):
        clip = data.Clip(files, window=window)
        rows, columns, _ = clip.read("video", (60, 60))[0] * 255 / 2
        height, width = rows[-1, 0] - rows[0, 0], columns[0, -1] - columns[0, 0]
        assert 70 < height < 120 and width == pytest.approx(-height if window % 2 else height, abs=1)
        assert (clip.read("truth", (60, 60))[0] - columns).abs().max() < 1.5
        corners.add((rows.min().item(), columns.min().item()))
    assert len(corners) > 12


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
