"""predict.py and predict.find, on a user's photos and videos."""

import csv
import io
import os
import shutil
import sys
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from PIL import Image
from pytest import approx

import data
import predict
import slot_attention
import train
from additions import motok_plus
from data import InputError
from nanoslots import checkpoint, toy, visualize
from nanoslots.media import frames
from nanoslots.prediction import objects
from tests.helpers.commands import fails, scores, segment
from tests.helpers.models import plain_motok
from tests.helpers.own_module import Palette
from tests.helpers.pictures import picture
from tests.helpers.project import ROOT, SHIPPED
from tests.helpers.videos import RGB, encode, numbers, write_video


def test_a_sideways_photo_gives_the_upright_result(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(tmp_path / "clean.png").rotate(90, expand=True).save(tmp_path / "télé phone.PNG", exif=exif)
    segment(tmp_path / "clean.png", tmp_path / "télé phone.PNG", "--out", tmp_path / "out", "--slots", 12)
    clean, phone = (Image.open(tmp_path / "out" / name) for name in ("clean.png", "télé phone.png"))
    assert phone.mode == "P" and phone.size == (60, 40) and np.array_equal(clean, phone)
    assert Image.open(tmp_path / "out/clean_overlay.jpg").size == (60, 40)


def test_a_folder_of_frames_equals_the_gif(tmp_path):
    frames = [Image.fromarray(frame[:40]).quantize() for frame in toy.make_clip(0)["rgb"]]
    frames[0].save(tmp_path / "b.gif", save_all=True, append_images=frames[1:])
    (tmp_path / "a").mkdir()
    for t, frame in enumerate(frames):
        frame.save(tmp_path / f"a/frame{t}.png")  # frame10 must follow frame9
    for stray in [".DS_Store", "._frame1.png", "Thumbs.db", "desktop.ini"]:
        (tmp_path / "a" / stray).write_bytes(b"x")
    segment(tmp_path / "a", tmp_path / "b.gif", "--out", tmp_path / "out", "--tokens")
    for kind in ["", "_tokens"]:
        a, b = (np.stack([Image.open(p) for p in sorted((tmp_path / "out" / f"{c}{kind}").iterdir())]) for c in "ab")
        assert a.shape == (12, 40, 64) and np.array_equal(a, b)
    assert Image.open(tmp_path / "out/a_overlay.gif").n_frames == 12
    colours = visualize.token_colours(checkpoint.load_model(SHIPPED)[0])
    assert np.array_equal(Image.open(tmp_path / "out/b_tokens/00011.png").convert("RGB"), colours[b[11]])


@pytest.mark.parametrize("bad", ["bad.jpg", "bad.gif", "bad.mp4", "bad.heic", "absent.png"])
def test_one_bad_file_loses_no_other(tmp_path, bad, capfd):
    picture(tmp_path / "a/x.jpg")
    picture(tmp_path / "b/X.png", 30, 30)
    if bad != "absent.png":
        (tmp_path / bad).write_bytes(b"not a picture")
    assert bad in fails(segment, tmp_path / "a/x.jpg", tmp_path / bad, tmp_path / "b/X.png", "--out", tmp_path / "out")
    assert {p.name for p in (tmp_path / "out").iterdir()} == {"x.png", "x_overlay.jpg", "X_2.png", "X_2_overlay.jpg"}


def test_inputs_are_never_overwritten(tmp_path):
    picture(photo := tmp_path / "clip/00000.png")
    before = photo.read_bytes()
    shutil.copy(photo, tmp_path / "00000.jpg")
    for given, out in [(photo, photo.parent), (tmp_path / "00000.jpg", photo.parent), (photo.parent, tmp_path)]:
        segment(given, "--out", out)
        assert photo.read_bytes() == before
    assert (photo.parent / "00000_2.png").exists() and (tmp_path / "clip_2_overlay.gif").exists()


def test_a_missing_extra_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    (tmp_path / "x.mp4").touch()
    assert 'pip install -e ".[video]"' in fails(segment, tmp_path / "x.mp4", "--out", tmp_path)


def test_an_mp4_goes_through_training_and_prediction(tmp_path, run):
    (tmp_path / "in").mkdir()
    rgb = toy.make_clip(0)["rgb"]
    write_video(tmp_path / "in/My clip.MP4", rgb)
    assert abs(np.stack(list(frames.read(tmp_path / "in/My clip.MP4"))) - rgb.astype(int)).mean() < 20  # lossy
    picture(tmp_path / "in/still/1.png")  # a clip of one frame
    out = run("--data", "folder", "--data_dir", tmp_path / "in", "--height", 32, "--width", 32)
    assert "no score" in scores(out)["note"] and (out / "motion.png").exists()
    predict.main([str(out), str(tmp_path / "in"), "--out", str(tmp_path / "out"), "--device", "cpu"])
    assert [len(list((tmp_path / "out" / name).iterdir())) for name in ("My clip", "still")] == [12, 1]


def test_dinosaur_takes_a_folder_as_photos(tmp_path, run, encoder, capsys):
    picture(tmp_path / "in/wide.jpg", 30, 200)
    picture(tmp_path / "in/more/tall.JPG", 90, 20)
    (tmp_path / "in/bad.jpg").touch()
    out = run("--model", "dinosaur", "--encoder", encoder, "--data", "folder", "--data_dir", tmp_path / "in")
    printed = capsys.readouterr().out
    assert "2 samples to train on" in printed and printed.count("left out") == 1 and "bad.jpg" in printed
    assert "bad.jpg" in fails(
        predict.main, [str(out), str(tmp_path / "in"), "--out", str(tmp_path / "out"), "--device", "cpu"]
    )
    assert [Image.open(tmp_path / "out" / name).size for name in ("wide.png", "tall.png")] == [(200, 30), (20, 90)]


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
            predict.find(wrong, SHIPPED, device="cpu")


def test_find_takes_a_model_of_ours_and_leaves_its_mode():
    loaded = checkpoint.load_model(SHIPPED)[0].train()
    assert np.array_equal(predict.find(RGB[:2], loaded).ids, predict.find(RGB[:2], SHIPPED, "cpu").ids)
    assert loaded.training
    for model in (plain_motok(), slot_attention.Model(slot_attention.Config(height=16, width=16))):
        found = predict.find(RGB[:3], model, stride=2)
        assert found.ids.shape == (2, 64, 64) and found.explain(-1).width


def test_find_refuses_any_other_module_in_one_line():
    with_needs = Palette()
    with_needs.needs = ["video"]
    for run, changes in [(Palette(), {}), (with_needs, {}), (Palette, {}), (plain_motok(), {"slots": 3})]:
        with pytest.raises(InputError, match="evaluate.slots"):
            predict.find(RGB[0], run, **changes)


def test_find_picks_the_checkpoint_that_suits(monkeypatch):
    asked, real = [], checkpoint.load_model
    monkeypatch.setattr(checkpoint, "load_model", lambda run, device: asked.append(run.name) or real(SHIPPED))
    predict.find(RGB[0], device="cpu"), predict.find(RGB[:2], device="cpu")
    assert asked == ["dinosaur.pt", "video.pt"]


def test_a_part_of_a_video_keeps_its_size_and_speed(tmp_path):
    write_video(tmp_path / "c.mp4", RGB[:, :40])  # 10 frames a second
    segment(tmp_path / "c.mp4", "--out", tmp_path / "out", "--stride", 2, "--start", 0.3, "--end", 1, "--save_slots")
    whole = np.stack(list(frames.read(tmp_path / "c.mp4")))
    expected, saved = predict.find(whole[3:10:2], SHIPPED, "cpu"), np.load(tmp_path / "out/c_slots.npz")
    assert np.array_equal([Image.open(p) for p in sorted((tmp_path / "out/c").iterdir())], expected.ids)
    assert np.array_equal(saved["slots"], expected.slots) and np.array_equal(saved["boxes"], expected.boxes)
    for name in ("c_overlay.mp4", "c_overlay.gif"):
        assert np.shape(list(frames.read(tmp_path / "out" / name))) == (4, 40, 64, 3)
        assert frames.frame_rate(tmp_path / "out" / name) == approx(5)
    assert "from --start to --end" in fails(segment, tmp_path / "c.mp4", "--out", tmp_path, "--start", 9)


def test_clips_makes_an_image_model_track_each_folder(tmp_path, run):
    for name in ("a/1", "a/2", "b/1"):
        picture(tmp_path / f"in/{name}.png")
    trained = run("--model", "slot_attention")
    predict.main([str(x) for x in (trained, tmp_path / "in", "--clips", "--out", tmp_path / "o", "--device", "cpu")])
    assert [len(list((tmp_path / "o" / name).iterdir())) for name in "ab"] == [2, 1]


def test_a_name_that_the_console_cannot_print(tmp_path, monkeypatch):
    picture(tmp_path / "猫.png")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    segment(tmp_path / "猫.png", "--out", tmp_path / "out")
    assert (tmp_path / "out/猫_overlay.jpg").exists()


@pytest.mark.parametrize("ending", ["mp4", "ts", "gif"])
def test_start_and_end_are_the_files_own_times(tmp_path, ending):
    path, times = tmp_path / f"x.{ending}", [0, 150, 160, 200, 210, 290, 300]
    if ending == "gif":
        first, *rest = (Image.new("L", (48, 32), 20 * (t + 1)) for t in range(7))
        first.save(path, save_all=True, append_images=rest, duration=[*(10 * np.diff(times)).tolist(), 100])
    else:
        encode(path, times, {"ts": "mpegts"}.get(ending, ending))
    assert numbers(objects.FrameRange(start=2, end=3).frames(path, [])) == [3, 4, 5]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid such names")
@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9.mp4"), "2024-05-01T12:30:00.mp4"])
def test_odd_names_in_and_h264_out(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    segment(encode(name, [0, 4]), "--out", ".")
    with open(name.replace(".mp4", "_overlay.mp4"), "rb") as file, av.open(file) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.codec_context.pix_fmt, stream.frames) == ("h264", "yuv420p", 2)


def test_masks_can_keep_their_frames_names(tmp_path):
    for t in range(100, 120, 5):
        picture(tmp_path / f"c/{t:05d}.jpg")
    segment(tmp_path / "c", "--out", tmp_path / "out", "--keep_names", "--stride", 2, "--start", 0.01)
    assert sorted(path.name for path in (tmp_path / "out/c").iterdir()) == ["00105.png", "00115.png"]


@pytest.fixture
def found(tmp_path, capsys):
    """Run predict.py on a clip, with a model that has a background. Returns its last line."""
    saved = checkpoint.load(ROOT / "checkpoints/shapes.pt")
    saved["settings"] |= {"model": "motok_plus", "module": "additions.motok_plus", "background": True}
    saved["weights"] |= motok_plus.Background(48).state_dict(prefix="background.") | {
        "background.score.bias": torch.ones(1)
    }
    train.write_checkpoint(tmp_path / "model.pt", saved)
    write_video(tmp_path / "c.mp4", toy.make_shapes(10**6)["rgb"])  # 10 frames a second

    def call(*flags, run=tmp_path / "model.pt"):
        predict.main([str(x) for x in (run, tmp_path / "c.mp4", "--out", tmp_path / "out", *flags, "--device", "cpu")])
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
    same = predict.find(tmp_path / "c.mp4", tmp_path / "model.pt", start=0.2, stride=2, device="cpu").tracks
    assert [[str(x) for x in row.values()] for row in same] == rows and all(0 < row["score"] <= 1 for row in same)


def test_a_video_shows_its_total_and_the_time_left_in_a_pipe_too(tmp_path, monkeypatch, capsys):
    write_video(tmp_path / "c.mp4", RGB[:8])
    clock = iter(range(0, 10**6, 20))
    monkeypatch.setattr(data, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    segment(tmp_path / "c.mp4", "--out", tmp_path / "out", "--stride", 2)
    assert "frames of c.mp4: 1 of 4, 0:01:00 left" in capsys.readouterr().out
