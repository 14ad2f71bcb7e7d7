"""Ids that last."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import metrics
from additions import common_fate
from nanoslots import toy
from nanoslots.media import results
from nanoslots.prediction import inference, objects, tracks, writer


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


def test_speed_goes_halfway_to_each_new_move():
    thing, speeds = tracks.Thing(), []
    for time, column in enumerate([0.0, 4.0, 4.0, 4.0, 2.0]):  # it moves, stops, and turns back
        thing.remember(torch.ones(1, 1), torch.tensor([[0, column]]), time)
        speeds.append(thing.speed[1].item())
    assert speeds == [0, 4, 2, 1, -0.5]


@pytest.mark.parametrize("shots", [[1], [3], [2, 1, 2], [1, 2, 1]], ids=str)
def test_only_a_shot_of_one_frame_is_a_photo(shots, encoder):
    """The last frame of a longer shot is followed by a cut too."""
    model = common_fate.Model(common_fate.Config(encoder, height=64, width=64)).eval()
    photos = []
    model.register_forward_pre_hook(lambda _, given: photos.append("photo" in given[0]))
    looks = torch.eye(128)[:, None, None, None].expand(-1, 1, 4, 4, -1)  # no two shots have anything in common
    samples = [{"features": looks[shot]} for shot, length in enumerate(shots) for _ in range(length)]
    cuts = [bool(out["cut"]) for out in tracks.in_shots(model, samples)]
    assert cuts == [t == length - 1 for length in shots for t in range(length)]
    assert photos == [length == 1 for length in shots for _ in range(length)]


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
    assert np.unique(Image.open(tmp_path / "x.png")).tolist() == [0, 260]
    assert objects.by_id([[maps]], "slots")[0, 0, 260] == 1
    assert objects.rows_of(maps, 0, 0)[0]["id"] == 260 and writer.draw(rgb, maps["masks"], 640, True).any()


def test_no_frame_gets_its_masks_from_one_that_is_unlike_it(encoder, monkeypatch):
    model = common_fate.Model(common_fate.Config(encoder, height=64, width=64, refine=0, photo_bias=1.0)).eval()
    model.foreground.linear.weight.data.normal_(std=0.3)
    monkeypatch.setattr(tracks, "CUT", 0.999)  # this encoder is random, and finds all photos alike
    photos = [toy.make_clip(seed)["rgb"][0] for seed in range(4)]
    for photo, (_, together) in zip(photos, objects.track(model, photos), strict=True):
        ((_, alone),) = objects.track(model, [photo])
        assert alone["masks"].any() and metrics.ari(together["masks"], alone["masks"]) == 1


class Squares(torch.nn.Module):
    """A model of the features' first channel, which is the foreground."""

    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def forward(self, batch):
        inside = batch["features"][..., 0]  # (1, 1, h, w)
        masks = torch.stack([1 - inside, inside], 2)
        return batch | {"masks": masks, "slots": torch.ones(1, 1, 2, 1), "foreground": inside}


@pytest.mark.parametrize(
    "film, expected",
    [
        ("aa.aa", "11011"),
        ("aa*aa", "11011"),
        ("aa..aa", "110011"),
        ("aa*.aa", "110011"),
        ("aa.aa.aa", "11011011"),
        ("aabb", "1122"),
        ("aa.bb", "11022"),
        ("aabbbaa", "1122233"),
        ("aa...aa", "1100022"),
    ],
)
def test_ids_outlast_a_flash_but_not_a_cut(film, expected):
    """Shots a and b show the same square on different backgrounds. A dot is a black frame, and a star a white one."""
    samples = []
    for letter in film:
        kinds = torch.full((1, 8, 8), 1 + "ab.*".index(letter))
        if letter.isalpha():
            kinds[0, 2:5, 2:5] = 0
        samples.append({"features": F.one_hot(kinds, 5).float()})
    found = tracks.identified(tracks.in_shots(Squares(), samples))
    assert "".join(str(inference.id_map(out, (8, 8))[3, 3].item()) for out in found) == expected
