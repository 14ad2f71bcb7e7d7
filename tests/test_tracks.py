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
from nanoslots.prediction import inference, objects, tracks, writer
from nanoslots.scoring.tally import Tally

# ---- Slots -------------------------------------------------------------------------------------


def clusters(*sizes):
    """The embeddings of 400 patches, of which the last are ground, with their foreground and ids."""
    ids = torch.cat([torch.full([size], i) for i, size in enumerate([*sizes, 400 - sum(sizes)])])
    return (3 * F.one_hot(ids, 16) + 0.15 * torch.randn(400, 16))[None], (ids < len(sizes)).float()[None, None], ids


def held(centres):
    return [None if centre[0] == common_fate.FAR else int(centre.argmax()) for centre in centres[0]]


def test_a_frame_gets_a_slot_for_each_of_its_objects():
    x, foreground, ids = clusters(30, 200, 8, 1)  # the last is a speck
    assert held(common_fate.regroup(x, foreground, 5)) == [1, 0, 2, None, None]
    assert held(common_fate.regroup(x, foreground * (ids != 1), 5)) == [0, 2, None, None, None]
    assert held(common_fate.regroup(x, 0 * foreground, 5)) == [None] * 5


def test_of_two_slots_on_one_object_the_smaller_gives_way():
    x = torch.zeros(1, 400, 16)
    x[0, 300:, 0] = 1.7  # at the end of the first slot's reach, but too near for an object of its own
    centres = common_fate.regroup(x, torch.ones(1, 1, 400), 3)
    assert (centres[0, :, 0] < 1).tolist() == [True, False, False] and (centres[0, 1:] == common_fate.FAR).all()


@pytest.mark.parametrize("paste, odds", [(0, 1 / 4), (9, 1 / 8)])
def test_pasted_masks_need_no_allowance_for_missed_objects(paste, odds, encoder):
    model = common_fate.Model(common_fate.Config(encoder, height=64, width=64, paste=paste))
    model.foreground.linear.bias.data[:] = -np.log(4)
    foreground = model.find_clusters(torch.randn(1, 4, 4, 128))[2]
    assert foreground.detach().numpy() == pytest.approx(2 * odds / (1 + odds))


def test_the_cluster_loss_wants_each_segment_tight_and_apart():
    x, _, ids = clusters(30, 30)
    moving = F.one_hot(ids, 4).T[None].float() * torch.tensor([1, 1, 0, 0])[:, None]
    joined, split = x.clone(), x.clone()
    joined[0, 30:60], split[0, :15, 5] = x[0, :30], 5
    right, *wrong = (common_fate.cluster_loss(y, moving) for y in (x, joined, split))
    assert right < 0.01 and min(wrong) > 0.2 and common_fate.cluster_loss(x, 0 * moving) == 0


def test_only_a_photo_gets_the_bias(encoder):
    model = common_fate.Model(common_fate.Config(encoder, height=64, width=64, photo_bias=20, refine=0)).eval()
    model.foreground.linear.weight.data.normal_(std=0.3)
    photo, clip = (list(objects.track(model, toy.make_clip(0)["rgb"][:frames])) for frames in (1, 4))
    assert (photo[0][1]["masks"] > 0).mean() > (clip[0][1]["masks"] > 0).mean() + 0.1
    model.foreground.linear.bias.data[:] = -15  # an empty photo stays empty
    assert not next(objects.track(model, toy.make_clip(0)["rgb"][:1]))[1]["masks"].any()


# ---- Ids ---------------------------------------------------------------------------------------


def frame(*things, cut=False):
    """A model's output on a grid of 8 x 40. Each thing is a square with a (kind, column, slot); the last is on top."""
    slots, kinds = torch.zeros(2, 8, 40, dtype=torch.long)
    for kind, column, slot in things:
        slots[3:6, column : column + 3], kinds[3:6, column : column + 3] = slot, kind
    out = {"masks": F.one_hot(slots, 3).movedim(2, 0).float(), "foreground": (slots > 0).flatten().float()}
    keys = F.one_hot(kinds.flatten(), 400).float()
    return out | {"keys": keys, "slots": torch.arange(3.0)[:, None], "cut": torch.tensor(cut)}


def told(story, cuts=()):
    """For each frame, the id at the middle of each of its things."""
    frames = [frame(*things, cut=t in [*cuts, len(story) - 1]) for t, things in enumerate(story)]
    maps = [inference.id_map(out, (8, 40)) for out in tracks.identified(frames)]
    return [[int(ids[4, column + 1]) for _, column, _ in things] for ids, things in zip(maps, story, strict=True)]


STORIES = {
    "two meet in one slot": ([[(5, 2, 1), (6, 8, 2)], [(5, 3, 1), (6, 6, 1)], [(5, 6, 2), (6, 3, 2)]], [[1, 2]] * 3),
    "twins pass": ([[(5, 3 + 4 * t, 1), (5, 31 - 4 * t, 2)] for t in range(8)], [[1, 2]] * 8),
    "a short absence": ([[(5, 2, 1)]] * 2 + [[]] * 9 + [[(5, 30, 2)]], [[1]] * 2 + [[]] * 9 + [[1]]),
    "a long absence": ([[(5, 2, 1)]] * 2 + [[]] * 31 + [[(5, 2, 1)]] * 2, [[1]] * 2 + [[]] * 31 + [[2]] * 2),
    "another takes its place": ([[(5, 2, 1)]] * 2 + [[(6, 2, 1)]] * 2, [[1], [1], [2], [2]]),
    "its like comes in": ([[(5, 30, 1)]] * 2 + [[(5, 30, 1), (5, 2, 2)]] * 2, [[1], [1], [1, 2], [1, 2]]),
    "a pole hides its middle": ([[(5, 2, 1), (5, 5, 1)]] * 2 + [[(5, 2, 1), (5, 6, 1)]] * 2, [[1, 1]] * 4),
    "two apart in one slot": ([[(5, 2, 1), (5, 20, 1)]] * 2, [[1, 2]] * 2),
    "a flicker": ([[], [(5, 2, 1)], [], [(5, 2, 1)]], [[], [0], [], [0]]),
    "a photo": ([[(5, 2, 2), (6, 20, 2)]], [[1, 1]]),
}  # fmt: skip


@pytest.mark.parametrize("name", STORIES)
def test_an_id_is_one_object(name):
    story, expected = STORIES[name]
    assert told(story) == expected


def test_a_cut_ends_every_id():
    assert told([[(5, 2, 1)]] * 4, cuts=[1]) == [[1], [1], [2], [2]]


@pytest.mark.parametrize("neck, count", [(0.6, 2), (0.9, 1)])
def test_a_faint_neck_parts_two_objects(neck, count):
    out = frame((5, 2, 1), (5, 5, 1), (5, 8, 1))
    out["foreground"].view(8, 40)[3:6, 6] = neck
    assert len(tracks.carry([], out, 0)) == count


def test_a_thing_keeps_its_first_and_last_views_and_the_older_are_less_sure_of_its_place():
    thing, key, here = tracks.Thing(), torch.ones(1, 1), torch.zeros(1, 2)
    for time in range(20):
        thing.remember(key, here, time)
    assert [then for *_, then in thing.views] == [0, 1, 2, 17, 18, 19]
    soon, late = (thing.likeness(key, here + 0.5, time)[1] for time in (20, 200))
    assert soon < late - 0.05 and late < 1


def test_speed_is_for_one_frame_however_long_the_absence():
    thing = tracks.Thing()
    for time, column in (0, 0.0), (4, 2.0):
        thing.remember(torch.ones(1, 1), torch.tensor([[0, column]]), time)
    assert thing.speed.tolist() == [0, 0.5]


def test_a_new_thing_takes_its_whole_piece_and_a_speck_is_no_thing():
    things, later = [], frame((6, 2, 1), (7, 20, 2))
    tracks.carry(things, frame((5, 2, 1)), 0)
    later["keys"].view(8, 40, -1)[3, 2] = F.one_hot(torch.tensor(5), 400)  # one patch is like the old thing
    later["masks"][0, 4:6, 20:23], later["masks"][2, 4:6] = 1, 0  # this slot is left with three patches
    masks = tracks.carry(things, later, 1)
    assert [mask.sum().item() for mask in masks.values()] == [9]


def test_a_frame_between_two_is_most_like_the_nearer():
    before, after = (dict(masks=torch.eye(2)[:, None], slots=torch.eye(2), ids=torch.tensor([0, i])) for i in (3, 7))
    between = tracks.blended(before, after, 0.25)
    assert between["ids"].tolist() == [0, 3, 7] and between["masks"][:, 0, 1].tolist() == [0, 0.75, 0.25]


def test_a_clip_may_hold_more_objects_than_slots_or_a_palette(encoder, monkeypatch, tmp_path):
    model = common_fate.Model(common_fate.Config(encoder, height=64, width=64, regroup=True, refine=0, vit_every=1))
    monkeypatch.setattr(tracks, "MEMORY", 1)

    def story(_, seen):
        return (frame((1 + t // 2, 2, 1), cut=t == 519) for t, _ in enumerate(seen))

    monkeypatch.setattr(tracks, "in_shots", story)
    *_, (rgb, maps) = objects.track(model, np.zeros((520, 8, 40, 3), np.uint8))
    results.save_ids(maps["masks"], tmp_path / "x.png")
    assert np.unique(Image.open(tmp_path / "x.png")).tolist() == [0, 260] and maps["slots"][260] == 1
    assert objects.rows_of(maps, 0, 0)[0]["id"] == 260 and writer.draw(rgb, maps["masks"], 640, True).any()


@pytest.mark.parametrize(
    "preds, switches, count_error",
    [
        ([[0, 7, 7, 9, 9]] * 3, 0, 0),
        ([[0, 7, 7, 9, 9], [0, 9, 9, 7, 7], [0, 7, 7, 9, 9]], 2, 0),  # each of the two changes twice
        ([[0, 7, 7, 9, 9], [0, 0, 0, 9, 9], [0, 7, 7, 9, 9]], 0, 0),  # lost, and found with its id
        ([[0, 7, 7, 9, 9], [0, 0, 0, 9, 9], [0, 3, 3, 9, 9]], 0.5, 0.5),  # and with another
        ([[0, 7, 7, 9, 9], [0, 9, 9, 9, 9], [0, 7, 7, 9, 9]], 0, 0),  # half of a mask is no match
        ([[0, 7, 7, 7, 7]] * 3, 0, 0.5),
    ],
)
def test_switches_and_the_count_on_worked_cases(preds, switches, count_error):
    tally = Tally(background=True, outlines=0)
    for pred in preds:
        tally.add(np.array([pred]), {"truth": np.array([[0, 1, 1, 2, 2]])})
    assert (tally.scores()["id_switches"], tally.scores()["count_error"]) == ([switches], [count_error])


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


def test_no_frame_gets_its_masks_from_one_that_is_unlike_it(encoder, monkeypatch):
    model = common_fate.Model(common_fate.Config(encoder, height=64, width=64, refine=0, photo_bias=1.0)).eval()
    model.foreground.linear.weight.data.normal_(std=0.3)
    monkeypatch.setattr(tracks, "CUT", 0.999)  # this encoder is random, and finds all photos alike
    photos = [toy.make_clip(seed)["rgb"][0] for seed in range(4)]
    for photo, (_, together) in zip(photos, objects.track(model, photos), strict=True):
        ((_, alone),) = objects.track(model, [photo])
        assert alone["masks"].any() and metrics.ari(together["masks"], alone["masks"]) == 1
