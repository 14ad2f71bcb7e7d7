"""common_fate.py, predict.find, and video in and out."""

import io
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import fails, picture
from PIL import Image
from pytest import approx
from test_own_files import SHIPPED, segment, write_video
from torch.testing import assert_close

import data
import predict
from additions import common_fate, dinosaur_plus
from nanoslots import checkpoint, toy, visualize
from nanoslots.datasets import features
from nanoslots.media import footage, imaging, results
from nanoslots.prediction import inference, objects, writer

RGB = toy.make_clip(0)["rgb"]


def small(encoder, **changes):
    return common_fate.Model(
        replace(common_fate.preset("quick", "toy"), encoder=encoder, height=64, width=64, **changes)
    )


def test_the_foreground_loss_by_hand():
    layer = common_fate.Foreground(1)
    layer.linear.weight.data[:], layer.linear.bias.data[:] = 2, 0
    x, p = torch.tensor([[[1.0], [0.5]]]), torch.tensor([2.0, 1]).sigmoid()
    assert_close(layer.loss(x, torch.tensor([[1.0, 0]]), 0.1), (-2 * p[0].log() - (1 - p[1]).log()) / 2 + 0.4)
    assert_close(layer(x)[0], p / p[0])
    assert layer(-x).max() < 0.6  # a frame of ground is not stretched to 1


def test_all_learns_but_the_encoder_and_masks_sum_to_one(encoder):
    model = small(encoder, block=1)
    out = model({"video": torch.rand(2, 2, 3, 64, 64), "motion": torch.randint(3, (2, 2, 64, 64))})
    out["loss"].backward()
    assert all((p.grad is None) == name.startswith("frozen.") for name, p in model.named_parameters())
    assert len(model.frozen.blocks) == 1
    assert_close(out["masks"].sum(2), torch.ones(2, 2, 4, 4))


def test_only_its_own_loss_moves_the_foreground(encoder):
    model = small(encoder)
    losses = model({"video": torch.rand(2, 2, 3, 64, 64), "motion": torch.randint(3, (2, 2, 64, 64))})["losses"]
    sum(term for name, term in losses.items() if name != "foreground").backward()
    assert all(p.grad is None for p in model.foreground.parameters())


def test_cached_live_and_streamed_agree_and_the_vit_skips_frames(encoder, tmp_path):
    model, calls = small(encoder, refine=32).eval(), []
    torch.nn.init.normal_(model.foreground.linear.weight)
    np.save(tmp_path / "rgb.npy", RGB[:8])
    clip = data.Clip({"video": tmp_path / "rgb.npy"}, range(8))
    with model.frozen.patchify.register_forward_hook(lambda _, inputs, out: calls.append(len(out))):
        streamed = np.stack([maps["masks"] for _, maps in objects.track(model, RGB[:8])])
    assert sum(calls) == 3 and len(np.unique(streamed)) > 1
    for _ in range(2):
        ids = torch.stack([inference.harden(out["masks"], (64, 64)) for out in inference.run_clip(model, clip)])
        assert (ids.numpy() == streamed).mean() > 0.98
        assert features.attach(model, [clip], ["features"], None, tmp_path)


@pytest.mark.parametrize(
    "cut, blended", [(99, [0, 1, 2, 3, 4, 5, 6, 6]), (5, [0, 1, 2, 3, 3, 5, 6, 6]), (6, [0, 1, 2, 3, 3, 3, 6, 6])]
)
def test_frames_between_are_blended_but_not_across_a_cut(encoder, monkeypatch, cut, blended):
    monkeypatch.setattr(inference, "run_samples", lambda _, seen: ({"masks": one["t"]} for one in seen))
    pictures = torch.rand(2, 1, 3, 16, 16)
    inputs = [inference.Input({"video": pictures[int(t >= cut)], "t": torch.tensor(float(t))}, None) for t in range(8)]
    assert [out["masks"] for _, out in inference.run_inputs(small(encoder), inputs)] == approx(blended)


def test_refine_moves_an_outline_onto_the_edge():
    y, x = np.mgrid[:64, :64]
    truth = torch.from_numpy((y > 19) & (y < 45) & (abs(x - 30) < y - 15) & (abs(x - 30) < 19)).long()
    coarse = F.avg_pool2d(F.one_hot(truth).movedim(2, 0).float(), 8)
    refined = inference.refine(coarse, 0.8 * truth.expand(3, -1, -1))
    errors = [(inference.harden(masks, (64, 64)) != truth).sum() for masks in (coarse, refined)]
    assert errors[0] > 30 and errors[1] == 0
    assert_close(refined.sum(0), torch.ones(64, 64))


def test_an_image_models_slots_follow_its_masks(encoder):
    model = dinosaur_plus.Model(replace(dinosaur_plus.preset("quick", "toy"), encoder=encoder, slots=4)).eval()
    orders = iter([[0, 1, 2, 3], [2, 0, 3, 1]])

    def shuffle(module, inputs, out):
        order = next(orders)
        return {"masks": torch.eye(4).view(1, 1, 4, 2, 2)[:, :, order], "slots": out["slots"][:, :, order]}

    model.register_forward_hook(shuffle)
    first, second = inference.run_samples(model, [{"video": torch.rand(1, 3, 32, 32)}] * 2)
    assert_close(first, second)


def test_find_takes_files_images_and_arrays(tmp_path):
    Image.fromarray(RGB[0]).save(tmp_path / "x.png")
    found = predict.find(RGB[:3], SHIPPED, "cpu", slots=5)
    assert (found.ids.shape, found.slots.shape, found.boxes.shape) == ((3, 64, 64), (3, 5, 48), (3, 5, 4))
    for k in np.unique(found.ids[2]):
        y, x = np.nonzero(found.ids[2] == k)
        assert found.boxes[2, k].tolist() == [x.min(), y.min(), x.max() + 1, y.max() + 1]
    for source in [str(tmp_path / "x.png"), Image.fromarray(RGB[0]), RGB[0], torch.from_numpy(RGB[0] / 255)]:
        assert np.array_equal(predict.find(source, SHIPPED, "cpu", slots=5).ids, found.ids[:1])
    for wrong in [RGB[0].transpose(2, 0, 1), RGB[0] * 1.0]:
        with pytest.raises(ValueError, match="an array"):
            predict.find(wrong, SHIPPED)


def test_find_picks_the_checkpoint_that_suits(monkeypatch):
    asked, real = [], checkpoint.load_model
    monkeypatch.setattr(checkpoint, "load_model", lambda run, device: asked.append(run.name) or real(SHIPPED))
    predict.find(RGB[0]), predict.find(RGB[:2])
    assert asked == ["dinosaur.pt", "video.pt"]


def test_a_part_of_a_video_keeps_its_size_and_speed(tmp_path):
    write_video(tmp_path / "c.mp4", RGB[:, :40])  # 10 frames a second
    segment(tmp_path / "c.mp4", "--out", tmp_path / "out", "--stride", 2, "--start", 0.3, "--end", 1, "--save_slots")
    frames = np.stack(list(footage.frames(tmp_path / "c.mp4")))
    expected, saved = predict.find(frames[3:10:2], SHIPPED, "cpu"), np.load(tmp_path / "out/c_slots.npz")
    assert np.array_equal([Image.open(p) for p in sorted((tmp_path / "out/c").iterdir())], expected.ids)
    assert np.array_equal(saved["slots"], expected.slots) and np.array_equal(saved["boxes"], expected.boxes)
    for name in ("c_overlay.mp4", "c_overlay.gif"):
        assert np.shape(list(footage.frames(tmp_path / "out" / name))) == (4, 40, 64, 3)
        assert footage.frame_rate(tmp_path / "out" / name) == approx(5)
    assert "from --start to --end" in fails(segment, tmp_path / "c.mp4", "--out", tmp_path, "--start", 9)


@pytest.mark.parametrize("rate", [24, 29.97, 120])
def test_a_gif_lasts_as_long_as_its_clip(tmp_path, rate):
    visualize.write_gif(tmp_path / "x.gif", RGB[np.arange(60) % 12, :8, :8], rate)
    assert Image.open(tmp_path / "x.gif").n_frames / footage.frame_rate(tmp_path / "x.gif") == approx(
        60 / rate, abs=0.02
    )


def test_the_background_is_drawn_plain_and_objects_are_boxed():
    ids = np.zeros((30, 30), np.uint8)
    ids[5:20, 5:8], ids[17:20, 5:20] = 2, 2
    drawn = writer.draw(np.full((30, 30, 3), 100, np.uint8), ids, 640, background=True)
    assert drawn[25, 25].tolist() == [50] * 3 and drawn[5, 19].tolist() == visualize.PALETTE[2].tolist()


def test_clips_makes_an_image_model_track_each_folder(tmp_path, run):
    for name in ("a/1", "a/2", "b/1"):
        picture(tmp_path / f"in/{name}.png")
    predict.main(
        [str(x) for x in (run("--model", "slot_attention"), tmp_path / "in", "--clips", "--out", tmp_path / "o")]
    )
    assert [len(list((tmp_path / "o" / name).iterdir())) for name in "ab"] == [2, 1]


def test_results_are_not_taken_for_inputs(tmp_path):
    for name in ("cat.jpg", "cat.png", "cat_overlay.jpg"):
        picture(tmp_path / "d" / name)
    before = (tmp_path / "d/cat.png").read_bytes()
    segment(tmp_path / "d/cat.jpg", "--out", tmp_path / "d")
    assert (tmp_path / "d/cat.png").read_bytes() == before and (tmp_path / "d/cat_2.png").exists()
    write_video(tmp_path / "d/v.mp4", RGB[:2])
    for _ in range(2):
        segment(tmp_path / "d", "--out", tmp_path / "d", "--cutouts", "--tokens", "--explain")
    inputs = [path.name for path in footage.find(tmp_path / "d", as_clips=False)]
    assert inputs == ["cat.jpg", "cat.png", "cat_overlay.jpg", "v.mp4"]


def test_an_old_result_stays_until_the_new_one_is_whole(tmp_path, monkeypatch):
    write_video(tmp_path / "c.mp4", RGB[:4])
    segment(tmp_path / "c.mp4", "--out", tmp_path / "out")
    before, real = {p: p.read_bytes() for p in (tmp_path / "out").rglob("*.*")}, results.save_ids

    def interrupted(ids, path):
        real(ids * 0, path)
        if path.stem == "00002":
            raise KeyboardInterrupt

    monkeypatch.setattr(results, "save_ids", interrupted)
    with pytest.raises(SystemExit):
        segment(tmp_path / "c.mp4", "--out", tmp_path / "out", "--overwrite")
    assert {p: p.read_bytes() for p in (tmp_path / "out").rglob("*.*")} == before


def test_a_name_that_the_console_cannot_print(tmp_path, monkeypatch):
    picture(tmp_path / "猫.png")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    segment(tmp_path / "猫.png", "--out", tmp_path / "out")
    assert (tmp_path / "out/猫_overlay.jpg").exists()


@pytest.mark.parametrize("ending", ["webp", "png"])
def test_animations_are_clips(tmp_path, ending):
    first, *rest = map(Image.fromarray, RGB[:3])
    first.save(path := tmp_path / f"x.{ending}", save_all=True, append_images=rest, lossless=True, duration=50)
    assert list(footage.find(tmp_path, as_clips=True)) == [path] and footage.frame_rate(path) == 20
    assert np.array_equal(list(footage.frames(path)), RGB[:3])


@pytest.mark.parametrize("ending", ["3gp", "m2ts"])
def test_more_kinds_of_video(tmp_path, ending):
    write_video(tmp_path / "x.mp4", RGB)
    assert len(list(footage.frames((tmp_path / "x.mp4").rename(tmp_path / f"x.{ending}")))) == 12


def test_a_headers_frame_count_is_only_a_hint(tmp_path, capfd):
    write_video(path := tmp_path / "x.avi", RGB)
    content = bytearray(path.read_bytes())
    at = content.index(b"strh") + 40  # the stream's length in frames
    content[at : at + 4] = (50_000).to_bytes(4, "little")
    path.write_bytes(content)
    assert cv2.VideoCapture(str(path)).get(cv2.CAP_PROP_FRAME_COUNT) == 50_000
    assert len(list(footage.frames(path, limit=12))) == 12 and "damaged" not in capfd.readouterr().err


def test_a_phones_video_is_turned_upright(tmp_path):
    write_video(path := tmp_path / "x.mp4", RGB[:2, :40])
    flat, content = next(footage.frames(path)), bytearray(path.read_bytes())
    at = content.index(b"tkhd") + 44  # the track's matrix, here set to a quarter turn clockwise
    content[at : at + 20] = np.array([0, 65536, 0, -65536, 0], ">i4").tobytes()
    path.write_bytes(content)
    assert np.array_equal(next(footage.frames(path)), np.rot90(flat, -1))


def test_12_bits_in_16_are_not_read_as_black(tmp_path):
    Image.fromarray(np.full((4, 4), 4000, np.uint16)).save(tmp_path / "x.tif")
    with pytest.raises(ValueError, match="x.tif.*16 bits, but no value above 4000"):
        imaging.read_photo(tmp_path / "x.tif")


def test_slots_that_an_image_model_keeps_swapping_stay_in_order():
    masks, recent = torch.eye(3).view(3, 1, 3), None
    for order in [[0, 1, 2]] + [[1, 2, 0]] * 6:
        found, recent = inference.slot_order(masks[order], recent)
        ordered = masks[order][found]
        assert torch.equal(ordered, masks)


def test_refine_treats_rows_and_columns_alike():
    masks, photo = torch.rand(2, 3, 9), torch.rand(3, 24, 72) / 8
    assert_close(inference.refine(masks.mT, photo.mT).mT, inference.refine(masks, photo))


def test_flow_is_scaled_along_the_side_that_it_runs_along():
    resized = data.resize("flow", torch.ones(1, 2, 8, 8), (4, 16))
    assert resized[0, :, 0, 0].tolist() == [0.5, 2]  # down, then right


def test_converted_flow_is_scaled_in_the_same_way():
    assert imaging.resized(np.ones((8, 8, 2), np.float32), (4, 16))[0, 0].tolist() == [0.5, 2]


def test_motion_teaches_the_objects_slots_and_patches_are_redrawn_in_their_places(encoder, monkeypatch):
    model, order = small(encoder, sample=3, slots=3), torch.randperm(16)
    x, ids = torch.randn(2, 1, 4, 4, 64), torch.randint(3, (2, 1, 4, 4))
    monkeypatch.setattr(torch, "randperm", lambda *_, **__: order)
    out = model({"features": x, "motion": ids.repeat_interleave(16, 2).repeat_interleave(16, 3)})
    moving = F.one_hot(ids.flatten(1))[..., 1:].mT.float()
    assert_close(out["losses"]["motion"], common_fate.motion_loss(out["masks"][:, 0, 1:].flatten(2), moving, dice=0.3))
    redrawn, _ = model.decoder.eval()(out["slots"][:, 0], x[:, 0])
    assert_close(out["losses"]["features"], (redrawn - x.flatten(1, 3))[:, order[:3]].square().mean())


def test_the_slots_centres_are_carried_to_the_next_frame(encoder):
    model, x = small(encoder), torch.randn(1, 4, 4, 64)
    _, (slots, centres) = model.track_fixed_slots(x, None)
    masks = [model.track_fixed_slots(x, (slots, carried))[0] for carried in (centres, centres.flip(1))]
    assert not torch.allclose(*masks)
