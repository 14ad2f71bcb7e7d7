"""Several objects: pasted pictures, slots that come and go, lasting ids, and the tracks that predict.py writes."""

import csv

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, fails, from_hub, picture
from PIL import Image
from test_own_files import write_video

import metrics
import predict
import train
from additions import common_fate, motok_plus
from nanoslots import checkpoint, toy
from nanoslots.datasets import paste
from nanoslots.media import results
from nanoslots.prediction import objects, tracks, writer

# ---- Slots -------------------------------------------------------------------------------------


def clusters(*sizes):
    """The embeddings of 400 patches, of which the last are ground, with their foreground and ids."""
    ids = torch.cat([torch.full([size], i) for i, size in enumerate([*sizes, 400 - sum(sizes)])])
    return (3 * F.one_hot(ids, 16) + 0.15 * torch.randn(400, 16))[None], (ids < len(sizes)).float()[None, None], ids


def held(centres):
    return [None if centre[0] == common_fate.FAR else int(centre.argmax()) for centre in centres[0]]


def test_slots_start_and_end_with_their_objects():
    x, foreground, ids = clusters(30, 200, 8, 1)  # the last is a speck
    centres = common_fate.regroup(x, foreground, torch.full((1, 5, 16), common_fate.FAR))
    assert held(centres) == [1, 0, 2, None, None]
    assert held(common_fate.regroup(x, foreground * (ids != 1), centres)) == [None, 0, 2, None, None]
    assert held(common_fate.regroup(x, 0 * foreground, centres)) == [None] * 5
    centres[0, 3] = centres[0, 0] + 0.1  # a second slot on the first object
    assert held(common_fate.regroup(x, foreground, centres)).count(1) == 1


def test_the_cluster_loss_wants_each_segment_tight_and_apart():
    x, _, ids = clusters(30, 30)
    moving = F.one_hot(ids, 4).T[None].float() * torch.tensor([1, 1, 0, 0])[:, None]
    joined, split = x.clone(), x.clone()
    joined[0, 30:60], split[0, :15, 5] = x[0, :30], 5
    right, *wrong = (common_fate.cluster_loss(y, moving) for y in (x, joined, split))
    assert right < 0.01 and min(wrong) > 0.2 and common_fate.cluster_loss(x, 0 * moving) == 0


def test_a_slot_keeps_its_place_among_the_others_and_only_a_photo_gets_the_bias(encoder):
    config = common_fate.Config(encoder, height=64, width=64, regroup=True, photo_bias=20, refine=0)
    model, features = common_fate.Model(config).eval(), 5 * torch.randn(1, 4, 4, 64)
    masks, (slots, centres) = model.track_clusters(features, None, bias=20)
    again, _ = model.track_clusters(features, (slots, centres.flip(1)), bias=20)
    assert torch.equal(again[:, 1:].flip(1).argmax(1), masks[:, 1:].argmax(1)) and len(masks.argmax(1).unique()) > 2

    model.foreground.linear.weight.data.normal_(std=0.3)
    photo, clip = (list(objects.track(model, toy.make_clip(0)["rgb"][:frames])) for frames in (1, 4))
    assert (photo[0][1]["masks"] > 0).mean() > (clip[0][1]["masks"] > 0).mean() + 0.1
    model.foreground.linear.bias.data[:] = -15  # an empty photo stays empty
    assert not next(objects.track(model, toy.make_clip(0)["rgb"][:1]))[1]["masks"].any()


# ---- Ids ---------------------------------------------------------------------------------------


def frame(objects, ground=0):
    """A model's output. `objects` has a (kind, column) for some of the slots 1 and 2."""
    slots, kinds = torch.zeros(4, 16, dtype=torch.long), torch.full((4, 16), ground)
    for slot, (kind, column) in objects.items():
        slots[1:3, column : column + 2], kinds[1:3, column : column + 2] = slot, kind
    masks = F.one_hot(slots, 3).movedim(2, 0).float()
    return {"masks": masks, "features": F.one_hot(kinds, 400).float(), "slots": torch.arange(3.0)[:, None]}


STORIES = {
    "a crossing": ([{1: (5, 2), 2: (6, 8)}] * 2 + [{1: (6, 4), 2: (5, 6)}] * 2, [(1, 2)] * 2 + [(2, 1)] * 2),
    "a short absence": ([{1: (5, 2)}] * 2 + [{}] * 3 + [{2: (5, 9)}], [(1, 0)] * 2 + [(0, 0)] * 3 + [(0, 1)]),
    "another takes its place": ([{1: (5, 2)}] * 2 + [{1: (6, 2)}] * 2, [(1, 0)] * 2 + [(2, 0)] * 2),
    "a flicker": ([{}, {1: (5, 2)}, {}, {1: (6, 2)}], [(0, 0)] * 4),
    "twins": ([{1: (5, 2), 2: (5, 9)}] * 2 + [{2: (5, 3), 1: (5, 8)}], [(1, 2)] * 2 + [(2, 1)]),
    "a photo": ([{2: (5, 2)}], [(0, 1)]),
}  # fmt: skip


@pytest.mark.parametrize("name", STORIES)
def test_an_id_is_one_object(name):
    story, expected = STORIES[name]
    assert [tuple(out["ids"][1:].tolist()) for out in tracks.identified(map(frame, story))] == expected


def test_a_clip_may_hold_more_objects_than_slots_or_a_palette(encoder, monkeypatch, tmp_path):
    model = common_fate.Model(common_fate.Config(encoder, height=64, width=64, regroup=True, refine=0, vit_every=1))
    monkeypatch.setattr(tracks, "MEMORY", 1)
    monkeypatch.setattr(tracks, "in_shots", lambda _, seen: (frame({1: (1 + t // 2, 2)}) for t, _ in enumerate(seen)))
    *_, (rgb, maps) = objects.track(model, np.zeros((520, 4, 16, 3), np.uint8))
    results.save_ids(maps["masks"], tmp_path / "x.png")
    assert np.unique(Image.open(tmp_path / "x.png")).tolist() == [0, 260] and maps["slots"][260] == 1
    assert objects.rows_of(maps, 0, 0)[0]["id"] == 260 and writer.draw(rgb, maps["masks"], 640, True).any()


# ---- Pasting -----------------------------------------------------------------------------------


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


# ---- What predict.py writes --------------------------------------------------------------------


@pytest.fixture
def found(tmp_path, capsys):
    """Run predict.py on a clip, with a model that has a background. Returns its last line."""
    saved = checkpoint.load(ROOT / "checkpoints/shapes.pt")
    saved["settings"]["background"] = True
    saved["weights"] |= motok_plus.Background(48).state_dict(prefix="background.") | {
        "background.score.bias": torch.ones(1)
    }
    checkpoint.save(tmp_path / "model.pt", saved)
    write_video(tmp_path / "c.mp4", toy.make_shapes(10**6)["rgb"])  # 10 frames a second

    def call(*flags, run=tmp_path / "model.pt"):
        predict.main([str(x) for x in (run, tmp_path / "c.mp4", "--out", tmp_path / "out", *flags)])
        return capsys.readouterr().out.splitlines()[-1]

    return call


def test_tracks_and_cutouts_agree_with_the_masks(found, tmp_path):
    last = found("--cutouts", "--start", 0.2, "--stride", 2)
    masks = np.stack([Image.open(file) for file in sorted((tmp_path / "out/c").iterdir())])
    expected = []
    for t, ids in enumerate(masks):
        for i in np.unique(ids[ids > 0]):
            y, x = np.nonzero(ids == i)
            box = x.min(), y.min(), x.max() + 1, y.max() + 1
            expected.append([t, 0.2 + 0.2 * t, i, x.mean(), y.mean(), len(x), *box])
            cutout = np.array(Image.open(tmp_path / f"out/c_cutouts/id{i}_{t:05d}.png"))
            assert np.array_equal(cutout[..., 3] == 255, (ids == i)[box[1] : box[3], box[0] : box[2]])
    head, *rows = csv.reader((tmp_path / "out/c_tracks.csv").read_text().splitlines())
    assert ",".join(head) == "frame,time,id,x,y,area,x0,y0,x1,y1,score"
    assert np.float64(rows)[:, :-1] == pytest.approx(np.float64(expected), abs=0.006)
    assert last == f"{len(np.unique(masks[masks > 0]))} objects in 3 frames"
    same = predict.find(tmp_path / "c.mp4", tmp_path / "model.pt", start=0.2, stride=2).tracks
    assert [[str(x) for x in row.values()] for row in same] == rows and all(0 < row["score"] <= 1 for row in same)


def test_the_shipped_model_sees_nothing_in_an_empty_scene():
    from_hub("facebook/dinov2-small")
    sky = np.linspace([90, 140, 220], [200, 220, 240], 120).astype(np.uint8)[:, None].repeat(160, 1)
    assert predict.find(np.stack([sky] * 4)).tracks == []


def test_the_shipped_model_waits_for_one_who_leaves(samples):
    from_hub("facebook/dinov2-small")
    ids = predict.find(samples.parent / "faults/leave_return.mp4").ids
    assert [np.unique(ids[t]).tolist() for t in (0, 10, 15, -1)] == [[0, 1], [0], [0, 2], [0, 1, 2]]


def test_a_cut_ends_every_id():
    outs = tracks.identified(frame({1: (5, 2)}, ground) for ground in (0, 0, 1, 1))
    assert [out["ids"].max() for out in outs] == [1, 1, 2, 2]


def test_no_frame_gets_its_masks_from_one_that_is_unlike_it(encoder, monkeypatch):
    model = common_fate.Model(common_fate.Config(encoder, height=64, width=64, refine=0, photo_bias=1.0)).eval()
    model.foreground.linear.weight.data.normal_(std=0.3)
    monkeypatch.setattr(tracks, "CUT", 0.999)  # this encoder is random, and finds all photos alike
    photos = [toy.make_clip(seed)["rgb"][0] for seed in range(4)]
    for photo, (_, together) in zip(photos, objects.track(model, photos), strict=True):
        ((_, alone),) = objects.track(model, [photo])
        assert alone["masks"].any() and metrics.ari(together["masks"], alone["masks"]) == 1
