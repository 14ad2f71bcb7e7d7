import shutil
import sys

import cv2
import numpy as np
import pytest
from conftest import ROOT, fails, id_map, loaded, picture, scores
from PIL import Image

import data
import predict
from nanoslots import toy, visualize
from nanoslots.datasets import folders
from nanoslots.media import footage, imaging

SHIPPED = ROOT / "tests/format1/toy.pt"


def segment(*arguments):
    predict.main([str(x) for x in (SHIPPED, *arguments, "--device", "cpu")])


def write_video(path, frames):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 10, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame[..., ::-1].copy())
    writer.release()


@pytest.mark.parametrize(
    "mode, ending",
    [("RGBA", "PNG"), ("CMYK", "tif"), ("RGB", "bmp"), ("P", "png"), ("L", "png"), ("LA", "png"), ("1", "png")],
)
def test_colour_modes(tmp_path, mode, ending):
    image = picture(tmp_path / "clean.png").convert(mode)
    image.save(tmp_path / f"x.{ending}")
    assert np.array_equal(imaging.read_photo(tmp_path / f"x.{ending}"), image.convert("RGB"))


@pytest.mark.parametrize(
    "name, scale, dtype", [("x.png", 257, np.uint16), ("x.tif", 257, ">u2"), ("x.tif", 1 / 255, np.float32)]
)
def test_deep_grey(tmp_path, name, scale, dtype):
    grey = np.array(picture(tmp_path / "clean.png").convert("L"))
    Image.fromarray((grey * float(scale)).astype(dtype)).save(tmp_path / name)
    assert np.array_equal(imaging.read_photo(tmp_path / name)[..., 1], grey)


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


def test_streamed_gif_reads_back(tmp_path):
    frames = [np.full((8, 9, 3), colour, np.uint8) for colour in [(255, 0, 0), (0, 255, 0), (0, 0, 255)]]
    visualize.write_gif(tmp_path / "x.gif", iter(frames))
    assert np.array_equal(list(footage.frames(tmp_path / "x.gif")), frames)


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


def test_a_gif_cut_anywhere_is_read_or_named(tmp_path):
    visualize.write_gif(tmp_path / "whole.gif", toy.make_clip(0)["rgb"][:2, :4, :4])
    content = (tmp_path / "whole.gif").read_bytes()
    for size in range(0, len(content), 3):
        (tmp_path / "cut.gif").write_bytes(content[:size])
        try:
            assert list(footage.frames(tmp_path / "cut.gif"))
        except ValueError as error:
            assert "cut.gif" in str(error)


def test_size_limits(tmp_path, run, monkeypatch):
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    assert "64 megapixels" in fails(segment, tmp_path / "huge.png", "--out", tmp_path / "out")
    monkeypatch.setattr(folders, "MAX_FRAMES", 5)
    write_video(tmp_path / "long.mp4", toy.make_clip(0)["rgb"])
    assert "past the limit of 5" in fails(run, "--data", "folder", "--data_dir", tmp_path / "long.mp4")


def test_a_missing_extra_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    (tmp_path / "x.mp4").touch()
    assert 'pip install ".[video]"' in fails(segment, tmp_path / "x.mp4", "--out", tmp_path)


def test_an_mp4_goes_through_training_and_prediction(tmp_path, run):
    (tmp_path / "in").mkdir()
    rgb = toy.make_clip(0)["rgb"]
    write_video(tmp_path / "in/My clip.MP4", rgb)
    assert abs(np.stack(list(footage.frames(tmp_path / "in/My clip.MP4"))) - rgb.astype(int)).mean() < 20  # lossy
    picture(tmp_path / "in/still/1.png")  # a clip of one frame
    out = run("--data", "folder", "--data_dir", tmp_path / "in", "--height", 32, "--width", 32)
    assert "no score" in scores(out)["note"] and (out / "motion.png").exists()
    predict.main([str(out), str(tmp_path / "in"), "--out", str(tmp_path / "out")])
    assert [len(list((tmp_path / "out" / name).iterdir())) for name in ("My clip", "still")] == [12, 1]


def test_dinosaur_takes_a_folder_as_photos(tmp_path, run, encoder, capsys):
    picture(tmp_path / "in/wide.jpg", 30, 200)
    picture(tmp_path / "in/more/tall.JPG", 90, 20)
    (tmp_path / "in/bad.jpg").touch()
    out = run("--model", "dinosaur", "--encoder", encoder, "--data", "folder", "--data_dir", tmp_path / "in")
    printed = capsys.readouterr().out
    assert "2 samples to train on" in printed and printed.count("left out") == 1 and "bad.jpg" in printed
    assert "bad.jpg" in fails(predict.main, [str(out), str(tmp_path / "in"), "--out", str(tmp_path / "out")])
    assert [Image.open(tmp_path / "out" / name).size for name in ("wide.png", "tall.png")] == [(200, 30), (20, 90)]


@pytest.mark.parametrize("palette", [True, False])
def test_davis_masks_are_for_scoring_only(tmp_path, palette):
    for t in range(2):
        picture(tmp_path / f"JPEGImages/480p/c/{t}.jpg")
    id_map(tmp_path / "Annotations/480p/c/0.png", np.eye(40, 60, dtype=np.uint8) * 255, palette)
    (train,), (val,) = (loaded("folder", split, tmp_path, tmp_path / ".cache") for split in ("train", "val"))
    truth = data.read(val, "truth")
    assert "truth" not in train.files and truth[0].unique().tolist() == [0, 1] and (truth[1] == 255).all()


@pytest.mark.parametrize("beside_results", [False, True])
@pytest.mark.parametrize("own", [".env", ".git/HEAD", "__MACOSX/x", "@eaDir/x", "notes.txt", "empty/"])
def test_a_folder_with_anything_of_the_users_in_it_is_kept(tmp_path, own, beside_results):
    visualize.write_gif(tmp_path / "a.gif", toy.make_clip(0)["rgb"][:2])
    if beside_results:
        segment(tmp_path / "a.gif", "--out", tmp_path / "out")
    (mine := tmp_path / "out/a" / own).parent.mkdir(parents=True, exist_ok=True)
    mine.mkdir() if own.endswith("/") else mine.write_text("mine")
    for _ in range(2):  # the second replaces the first's result
        segment(tmp_path / "a.gif", "--out", tmp_path / "out", "--overwrite")
    assert mine.exists() and (tmp_path / "out/a_2/00001.png").exists() and not (tmp_path / "out/a_3").exists()
