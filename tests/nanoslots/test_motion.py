"""Motion masks from flow."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

import metrics
from nanoslots import motion, toy
from nanoslots.media import flow as estimates
from nanoslots.media import imaging

Y, X = np.mgrid[:128, :128]


def perspective_flow(depth, travel, turn, moves=0):
    """The exact flow of a pinhole camera with MOVi's lens, over points that move by `moves` in 3D."""
    points = np.stack([X - 63.5, Y - 63.5, np.full_like(depth, 140)], -1) * depth[..., None] / 140
    after = (points + moves - travel) @ Rotation.from_rotvec(turn).as_matrix()
    return np.stack(
        [140 * after[..., 1] / after[..., 2] + 63.5 - Y, 140 * after[..., 0] / after[..., 2] + 63.5 - X], -1
    )


@pytest.mark.parametrize("seed", range(8))
def test_orbiting_camera_over_resting_objects(seed):
    """As in MOVi-E: a slanted floor, 15 resting objects with parallax, and one that is thrown."""
    rng = np.random.default_rng(seed)
    depth = 10 / (1 + (Y - 64) / 140)
    for y, x in rng.integers(5, 105, (15, 2)):
        depth[y : y + 18, x : x + 14] = depth[y + 18, x] * rng.uniform(0.7, 0.95)
    thrown = np.hypot(Y - 40, X - 70) < 9
    depth[thrown] = 6
    travel = np.array([rng.choice([-0.2, 0.2]), *rng.uniform(-0.06, 0.06, 2)])
    turn = np.array([travel[1], -travel[0], 0]) / 10  # keeps the middle of the floor in view
    still = perspective_flow(depth, travel, turn)
    assert np.mean(motion.length(still - motion.camera_flow(still)) > motion.TOLERANCE) > 0.03
    assert not motion.moving_objects(still).any()
    flow = perspective_flow(depth, travel, turn, thrown[..., None] * np.array([0, 0.12, 0]))
    assert np.array_equal(motion.moving_objects(flow), thrown)


def test_driving_down_a_street():
    depth = np.minimum(np.minimum(560 / abs(X - 63.5), 210 / np.maximum(Y - 63.5, 1e-3)), 60)
    walker = (abs(Y - 100) < 9) & (abs(X - 64) < 5)
    flow = perspective_flow(depth, np.array([0, 0, 0.6]), [0, 0.01, 0], walker[..., None] * np.array([0.15, 0, 0]))
    assert np.array_equal(motion.moving_objects(flow), walker)


@pytest.mark.parametrize("pan", [(0, 0), (0, 3), (-1.5, 0.7)])
def test_touching_objects_under_a_pan_come_apart(pan):
    truth = np.zeros((128, 128), int)
    truth[20:60, 20:60], truth[40:70, 50:70] = 1, 2
    flow = np.array([[0, 0], [1, 1], [1, -1]])[truth] + np.array(pan)
    assert np.array_equal(motion.moving_objects(flow), truth)


def test_a_near_thing_passes_a_sliding_camera_but_a_followed_thing_moves():
    box = (abs(Y - 60) < 15) & (abs(X - 60) < 15)
    assert not motion.moving_objects(np.where(box[..., None], [0, 4], [0, 2])).any()
    assert np.array_equal(motion.moving_objects(np.where(box[..., None], [0, 0], [0, 2])), box)


@pytest.mark.parametrize("shape", [(1, 1), (3, 50), (32, 32)])
@pytest.mark.parametrize("value", [0, np.nan, np.inf, 5])
def test_uniform_or_unknown_flow_gives_no_mask(shape, value):
    assert not motion.moving_objects(np.full((*shape, 2), value)).any()


def test_toy_flow_is_true_and_gives_away_the_moving_objects():
    clips, found, errors = [toy.make_clip(seed) for seed in range(10)], [], []
    assert np.array_equal(clips[0]["rgb"], toy.make_clip(0)["rgb"])
    assert any((clip["segment"] != clip["moving"]).any() for clip in clips)
    for clip in clips:
        flow, grey = clip["forward_flow"][5].astype(float), clip["rgb"].mean(-1)
        ids = motion.moving_objects(flow)
        assert not ids[clip["moving"][5, ..., 0] == 0].any()
        found.append(metrics.mbo(ids, clip["moving"][5]))
        warped = ndimage.map_coordinates(grey[6], np.mgrid[:64, :64] + flow.transpose(2, 0, 1), order=1)
        errors.append([np.median(abs(warped - grey[5])), np.median(abs(grey[6] - grey[5]))])
    assert np.nanmean(found) > 0.85 and np.mean(errors, 0)[0] < np.mean(errors, 0)[1] / 1.5


def test_estimated_flow_of_a_square_that_moves_right():
    rng = np.random.default_rng(0)
    ground, square = (
        np.kron(rng.integers(0, 255, (*n, 3)), np.ones((4, 4, 1))).astype(np.uint8) for n in [(60, 108), (15, 15)]
    )
    frames = [ground.copy(), ground.copy()]
    frames[0][90:150, 100:160], frames[1][90:150, 104:164] = square, square
    for three in motion.with_neighbours(frames):  # the last frame goes on as it came
        assert motion.estimated("flow", "flow", *three)[120, 130] == pytest.approx([0, 4], abs=0.2)
    assert metrics.mbo(motion.estimated("motion", "flow", None, *frames), (frames[0] != ground).any(-1)) > 0.75


def resting_scene(seed, horizon=-76, dome=None):
    """Nine boxes stand on a floor. Returns the depth and the true ids."""
    depth, truth = 1400 / np.maximum(Y - horizon, 1e-3), np.zeros((128, 128), int)
    if dome:
        depth = np.minimum(depth, dome * 140 / np.sqrt((X - 63.5) ** 2 + (Y - 63.5) ** 2 + 140**2))
    floor, rng = depth.copy(), np.random.default_rng(seed)
    for i, (row, column) in enumerate(np.ndindex(3, 3), 1):
        y, x = 62 + 26 * row + rng.integers(8), 8 + 40 * column + rng.integers(16)
        depth[y - 17 : y, x : x + 16], truth[y - 17 : y, x : x + 16] = floor[y, x], i
    return depth, truth


def orbit(depth, speed=0.15):
    return perspective_flow(depth, speed * np.array([1, 0.2, 0.1]), speed * np.array([0.02, -0.1, 0]))


def in_16_bits(flow):
    return np.floor((flow + 40) / 80 * 65535) / 65535 * 80 - 40


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "scene, speed, spoil",
    [
        ({}, 0.15, lambda flow: flow),
        ({}, 0.15, in_16_bits),
        ({}, 0.15, lambda flow: flow + np.random.default_rng(0).normal(0, 0.005, flow.shape)),
        ({}, 0.005, lambda flow: flow),  # a camera that hardly moves
        ({"horizon": 20, "dome": 40}, 0.15, in_16_bits),  # a low camera, and a curved backdrop
    ],
)
def test_parallax_outlines_what_stands_still(seed, scene, speed, spoil):
    depth, truth = resting_scene(seed, **scene)
    flow = spoil(orbit(depth, speed))
    assert not motion.moving_objects(flow).any()
    assert metrics.f1(motion.outlined_objects(flow), truth) == 1


@pytest.mark.parametrize("noise", [0, 0.01, 0.3])
def test_bare_ground_and_noise_give_no_mask(noise):
    flow = orbit(1400 / (Y + 76)) + np.random.default_rng(0).normal(0, noise, (128, 128, 2))
    assert not motion.outlined_objects(flow).any()


def test_a_still_camera_sees_even_slow_things():
    truth = resting_scene(0)[1]
    flow = in_16_bits((truth % 2)[..., None] * np.array([0.03, 0.02]))
    assert np.array_equal(motion.outlined_objects(flow) > 0, truth % 2 == 1)


@pytest.mark.parametrize("shape", [(1, 1), (3, 50), (32, 32)])
@pytest.mark.parametrize("value", [0, np.nan, 5])
def test_uniform_flow_outlines_nothing(shape, value):
    assert not motion.outlined_objects(np.full((*shape, 2), value)).any()


def test_without_a_plane_or_an_exact_flow_it_gives_what_flow_gives():
    walker = (abs(Y - 100) < 9) & (abs(X - 64) < 5)
    street = np.minimum(np.minimum(560 / abs(X - 63.5), 210 / np.maximum(Y - 63.5, 1e-3)), 60)
    driving = perspective_flow(street, np.array([0, 0, 0.6]), [0, 0.01, 0], walker[..., None] * np.array([0.15, 0, 0]))
    estimated = estimates.by_dis(*map(estimates.grey, toy.make_clip(0)["rgb"][:2]))
    for flow in (driving, estimated):
        assert np.array_equal(motion.outlined_objects(flow), motion.moving_objects(flow))


@pytest.mark.parametrize("side", [60, 170])
def test_a_thing_that_crosses_the_frame_is_salient_even_if_it_fills_it(side):
    rng = np.random.default_rng(0)
    ground, thing = (np.kron(rng.integers(0, 255, (60, 120, 3)), np.ones((4, 4, 1))).astype(np.uint8) for _ in range(2))
    frames, truth = [ground[:, 2 * t : 2 * t + 432].copy() for t in range(3)], np.zeros((240, 432), int)
    for t, frame in enumerate(frames):
        frame[35 : 35 + side, 40 + 4 * t : 40 + 4 * t + 2 * side] = thing[:side, : 2 * side]
    truth[35 : 35 + side, 44 : 44 + 2 * side] = 1
    _, middle, last = (motion.estimated("motion", "salient", *three) for three in motion.with_neighbours(frames))
    assert metrics.mbo(middle, truth) > 0.85 and metrics.f1(middle, truth) == 1 and last.any()
    assert not motion.estimated("motion", "salient", None, frames[0], None).any()


def test_a_salient_mask_leaves_out_the_smear_of_either_direction(monkeypatch):
    def smeared(now, then):  # a square that moves right, whose flow spills over what it is about to cover
        flow, forwards = np.zeros((*now.shape, 2), np.float32), then.mean() > now.mean()
        flow[40:80, slice(60, 120) if forwards else slice(40, 100), 1] = 3 if forwards else -3
        return flow

    monkeypatch.setattr(estimates, "by_dis", smeared)
    monkeypatch.setattr(estimates, "proof", lambda *_, margin: 1)
    before, frame, after = (np.full((240, 240, 3), grey, np.uint8) for grey in (10, 20, 30))
    middle = motion.salient_objects(frame, [before, after])
    assert middle[40:80, 60:100].all() and np.count_nonzero(middle) == 40 * 40


def test_a_small_clip_gets_the_masks_of_dis_where_block_matching_fails():
    """The square moves 7 pixels a frame, which is past the reach of block matching."""
    rng = np.random.default_rng(0)
    ground, skin = (ndimage.gaussian_filter(rng.normal(size=(n, n, 3)), (1.5, 1.5, 0)) * 300 for n in (64, 24))
    clip = np.stack([100 + ground] * 3)
    for t in range(3):
        clip[t, 20:44, 12 + 7 * t : 36 + 7 * t] = 180 + skin
    truth = np.zeros((64, 64), bool)
    truth[20:44, 19:43] = True
    found = imaging.resized(motion.estimated("motion", "plane", *clip.clip(0, 255).astype(np.uint8)), (64, 64))
    assert np.sum((found == 1) & truth) > 0.6 * np.sum((found == 1) | truth)
