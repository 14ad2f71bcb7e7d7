"""The built-in 3D clips: their labels agree with their pictures, and with geometry worked out by hand."""

import numpy as np
import pytest
from pytest import approx
from scipy import ndimage

from nanoslots import toy
from nanoslots.datasets import rendered
from tests.helpers.commands import fails, scores


@pytest.fixture(scope="module", params=["shapes", "scenes"])
def clips(request):
    make = rendered.KINDS[request.param][0]
    return request.param, [make(seed) for seed in range(8 if request.param == "shapes" else 2)]


def test_each_kind_has_its_sizes_and_some_objects_at_rest(clips):
    kind, made = clips
    frames, size, fewest, most = {"shapes": (8, 64, 3, 6), "scenes": (12, 128, 6, 23)}[kind]  # some are out of view
    for clip in made:
        assert {x.shape[:3] for x in clip.values()} == {(frames, size, size)}
        ids, moving = np.unique(clip["segment"])[1:], np.unique(clip["moving"])[1:]
        assert fewest <= len(ids) and ids.max() <= most and len(moving) < len(ids)
        assert all(len(np.unique(clip["classes"][clip["segment"] == i])) == 1 for i in ids)
        assert np.array_equal(clip["classes"] > 0, clip["segment"] > 0)
    assert any(clip["moving"].any() for clip in made)


def test_the_flow_carries_each_pixel_to_its_own_object(clips):
    carried, left = [], []
    for clip in clips[1]:
        ids, flow = clip["segment"][..., 0], clip["forward_flow"][0].astype(float)
        places = np.indices(ids[0].shape) + np.moveaxis(flow, 2, 0)
        arrived = ndimage.map_coordinates(ids[1], places, order=0, mode="nearest")
        moves = clip["moving"][0, ..., 0] > 0
        carried += list((arrived != ids[0])[moves])
        left += list((ids[1] != ids[0])[moves])
    assert np.mean(carried) < 0.5 * np.mean(left)


def test_tracking_clips_are_short_to_train_on_and_long_to_score():
    short, long = map(rendered.KINDS["scenes_track"][0], (1, 10**6))
    assert (len(short["rgb"]), len(long["rgb"])) == (3, 24)
    # Time runs faster in a training clip. Its flow must still lead to the next frame.
    ids, flow = short["segment"][..., 0], short["forward_flow"][0].astype(float)
    places = np.indices(ids[0].shape) + np.moveaxis(flow, 2, 0)
    arrived = ndimage.map_coordinates(ids[1], places, order=0, mode="nearest")
    assert (arrived != ids[0]).mean() < 0.5 * (ids[1] != ids[0]).mean()


def solid(shape):
    places, turns = np.float32([[0, 0, 1]] * 2), np.float32([np.eye(3)] * 2)
    return rendered.Solid(shape, np.ones(3, np.float32), 1, rendered.plain((1, 0, 0)), places, turns)


@pytest.mark.parametrize(
    "shape, distances",
    [(rendered.BOX, [4, 4, 4]), (rendered.CYLINDER, [4, 4.2, 4.2]), (rendered.BALL, [4, 4.2, np.inf])],
)
def test_rays_meet_each_shape_where_they_should(shape, distances):
    starts = np.float32([[5, 0, 1], [5, 0.6, 1], [5, 0.6, 1.9], [5, 1.1, 1], [-5, 0, 1]])  # the last two miss
    assert rendered.meet(solid(shape), 0, starts, np.float32([[-1, 0, 0]])) == approx(
        [*distances, np.inf, np.inf], abs=1e-4
    )


def test_a_ball_has_its_size_its_depth_and_a_shadow():
    eyes, sun = np.float32([[6, 0, 8]] * 2), np.float32([0, 0.8, 0.6])
    clip = rendered.film([solid(rendered.BALL)], rendered.plain((1, 1, 1)), eyes, sun, size=64)
    distance = np.hypot(6, 7)
    radius = 32 * rendered.FOCAL / np.sqrt(distance**2 - 1)
    assert clip["segment"].sum() == approx(np.pi * radius**2, rel=0.05)
    assert clip["depth"][clip["segment"] > 0].min() == approx(distance - 1, abs=0.02)
    assert abs(clip["forward_flow"]).max() < 1e-3
    _, columns = np.nonzero((clip["rgb"][0] == round(0.6 * 255)).all(-1))
    assert len(columns) > 50 and columns.mean() < 28  # the sun is on the right


def test_a_class_has_a_look_of_its_own():
    looks = []
    for clip in map(toy.make_scenes, (0, 1)):
        labels = clip["classes"][..., 0]
        looks.append({c: clip["rgb"][labels == c].mean(0) for c in np.unique(labels)[1:]})
    gaps = {(a, b): np.linalg.norm(x - y) for a, x in looks[0].items() for b, y in looks[1].items()}
    same, other = ([gap for (a, b), gap in gaps.items() if (a == b) == wanted] for wanted in (True, False))
    assert len(same) > 3 and np.mean(same) < 0.5 * np.mean(other)


def test_the_command_writes_the_clips_that_training_draws(tmp_path, run):
    toy.main(["shapes", str(tmp_path / "d"), "--train", "2", "--val", "1"])
    assert np.array_equal(np.load(tmp_path / "d/train/1/rgb.npy"), toy.make_shapes(1)["rgb"])
    written = scores(run("--data", "npy", "--data_dir", tmp_path / "d"))
    built_in = scores(run("--data", "shapes", "--val_samples", 1, name="built_in"))
    assert written["block_pattern"] == built_in["block_pattern"] and "mbo_class" in written
    assert "exists already" in fails(toy.main, ["toy", str(tmp_path / "d")])
