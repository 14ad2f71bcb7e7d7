"""Inputs that could give a wrong result in silence, or an unclear message."""

import json
import struct
from itertools import product

import av
import numpy as np
import pytest
import torch
from conftest import fails, id_map, loaded, picture
from PIL import Image
from test_own_files import segment

import data
import evaluate
import motok
from nanoslots import prepare, records
from nanoslots.media import footage, results
from nanoslots.prediction import objects

# ---- Video as a player shows it ----------------------------------------------------------------


def greys(path, count=30, kind=None, times=None, codec="libx264", **settings):
    """Ten frames a second, of which frame t is a grey of 8 t."""
    with av.open(
        str(path), "w", format=kind, options={"movflags": "faststart"} if path.suffix == ".mp4" else {}
    ) as file:
        stream = file.add_stream(
            codec, 10, settings.pop("options", {"bf": "3", "b_strategy": "0", "sc_threshold": "0"})
        )
        stream.codec_context.width, stream.codec_context.height = 64, 48
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        for t in range(count):
            picture = np.full((48, 64, 3), 8 * t, np.uint8)
            picture[:8] = np.random.default_rng(t).integers(256, size=(8, 64, 3))
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            frame.pts = times[t] if times else t
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def read(path):
    """Each frame's number, its time in tenths, and which frame it really is."""
    return [(n, round(10 * time), round(frame[24:].mean() / 8)) for n, time, frame in footage.timed_frames(path)]


WHOLE = [(t, t, t) for t in range(30)]


@pytest.mark.parametrize(
    "name, kind",
    [("x.avi", None), ("x.mkv", None), ("x.ts", None), ("x.nut", None), ("x.bin", "mp4"), ("x", "matroska")],
)
def test_any_container_and_any_ending(tmp_path, capsys, name, kind):
    path = greys(tmp_path / name, kind=kind)
    (tmp_path / "notes.txt").write_text("FFmpeg would play this.\n" * 999)
    assert read(path) == WHOLE and list(footage.find(tmp_path, as_clips=True)) == [path] and not capsys.readouterr().err
    list(objects.Part(start=1, end=2).frames(path, taken := []))
    assert [number for number, _ in taken] == list(range(10, 20))


def test_timestamps_that_start_anew(tmp_path):
    (tmp_path / "twice.ts").write_bytes(greys(tmp_path / "x.ts").read_bytes() * 2)
    assert read(tmp_path / "twice.ts") == [(t, t, t % 30) for t in range(60)]


def test_a_frame_that_is_shown_for_longer_is_no_loss(tmp_path, capsys):
    path = greys(tmp_path / "x.mp4", 4, times=[0, 1, 7, 8], options={"bf": "0"})
    assert read(path) == [(0, 0, 0), (1, 1, 1), (2, 7, 2), (3, 8, 3)] and not capsys.readouterr().err


@pytest.mark.parametrize("turns, mirrored", list(product(range(4), [False, True])))
def test_every_display_matrix(tmp_path, turns, mirrored):
    stored = next(footage.frames(path := greys(tmp_path / "x.mp4", 2)))
    shown = np.rot90(stored[:, ::-1] if mirrored else stored, -turns)
    # The file's matrix takes a row (x, y) to its place on the screen, where y points down.
    (a, b), (c, d) = np.diag([-1 if mirrored else 1, 1]) @ np.linalg.matrix_power([[0, 1], [-1, 0]], turns) << 16
    content, at = bytearray(path.read_bytes()), path.read_bytes().index(b"tkhd") + 44
    content[at : at + 20] = struct.pack(">5i", a, b, 0, c, d)
    path.write_bytes(content)
    assert np.array_equal(next(footage.frames(path)), shown)


def test_lost_frames_are_named_and_the_others_keep_their_numbers(tmp_path, capsys):
    path = greys(tmp_path / "x.mp4", options={"g": "1"})
    content = bytearray(path.read_bytes())
    with av.open(str(path)) as file:
        for packet in list(file.demux())[10:12]:
            content[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(content)
    kept = [t for t in range(30) if t not in (10, 11)]
    assert read(path) == [WHOLE[t] for t in kept] and "2 frames are lost, from number 10" in capsys.readouterr().err
    segment(path, "--out", tmp_path)
    assert sorted(int(file.stem) for file in (tmp_path / "x").iterdir()) == kept


@pytest.mark.parametrize("name", ["x.mp4", "x.mkv", "x.avi"])
def test_a_video_that_is_cut_short_says_so(tmp_path, capsys, name):
    content = greys(path := tmp_path / name, options={"g": "1"}).read_bytes()
    path.write_bytes(content[: len(content) * 2 // 3])
    assert 10 < len(read(path)) < 25 and f"warning: {path}: " in capsys.readouterr().err


@pytest.mark.parametrize("curve", [1, 16, 18])
def test_hdr_is_named(tmp_path, capsys, curve):
    read(greys(tmp_path / "x.mp4", 2, color_trc=curve))
    assert ("is HDR" in capsys.readouterr().err) == (curve > 1)


def test_a_tiff_of_several_pages_is_a_clip_unless_one_is_a_thumbnail(tmp_path):
    first, *rest = (Image.new("L", (8, 32), 8 * t) for t in range(3))
    first.save(tmp_path / "stack.tif", save_all=True, append_images=rest)
    first.save(tmp_path / "photo.tif", save_all=True, append_images=[first.resize((2, 8))])
    assert read(tmp_path / "stack.tif") == WHOLE[:3] and footage.is_photo(tmp_path / "photo.tif")


# ---- Folders and labels ------------------------------------------------------------------------


def test_a_folder_that_mixes_series_is_no_clip(tmp_path, run):
    for t, kind in product(range(3), ["rgba", "depth"]):
        picture(tmp_path / f"in/{kind}_{t}.png")
    assert "depth_#.png, rgba_#.png" in fails(segment, tmp_path / "in", "--out", tmp_path / "out")
    assert "mixes" in fails(run, "--data", "folder", "--data_dir", tmp_path / "in")


def labelled_clip(frames, masks, ids):
    for t, mask in enumerate(ids):
        picture(frames / f"{t}.png", *mask.shape)
        id_map(masks / f"{t}.png", mask)


def score(tmp_path, *flags):
    flags = [*flags, "--data", "folder", "--data_dir", tmp_path / "in", "--json", tmp_path / "r", "--overwrite"]
    evaluate.main([str(x) for x in flags])
    return json.loads((tmp_path / "r").read_text())["discovery"]


TWO = np.zeros((2, 20, 30), np.uint8)
TWO[:, 5:10, 5:10], TWO[:, 12:17, 15:25] = 1, 2


def test_clips_whose_folders_have_one_name_go_by_their_parents(tmp_path):
    for clip in "ab":
        labelled_clip(tmp_path / f"in/{clip}/images", tmp_path / f"in/{clip}/masks", TWO)
    segment(tmp_path / "in", "--out", tmp_path / "out")
    assert (tmp_path / "out/b/00001.png").exists()
    assert score(tmp_path, "--predictions", tmp_path / "out")["protocol"]["samples"] == 2
    (tmp_path / "c/img1").mkdir(parents=True)
    assert list(footage.clip_names([tmp_path / "c/img1"]).values()) == ["c"]


@pytest.mark.parametrize("first, second", [(200, 300), (255, 256), (1, 65535)])
def test_whatever_predict_writes_is_scored(tmp_path, first, second):
    truth = TWO.copy()
    truth[0][truth[0] == 2] = 0  # so one frame has a palette, and the next 16 bits
    labelled_clip(tmp_path / "in/images/c", tmp_path / "in/masks/c", truth)
    (tmp_path / "out").mkdir()
    for t, ids in enumerate(np.array([0, first, second])[truth]):
        results.save_ids(ids, tmp_path / f"out/c/{t}.png")
    found = score(tmp_path, "--predictions", tmp_path / "out")
    assert found["fg_ari"] == found["mbo"] == found["j"] == 100


def test_labels_that_are_only_prompts_are_named(tmp_path, capsys):
    labelled_clip(tmp_path / "in/images/c", tmp_path / "in/masks/c", TWO)
    score(tmp_path, "--predictions", tmp_path / "in/masks")
    assert not capsys.readouterr().err
    labelled_clip(tmp_path / "in/images/c", tmp_path / "in/masks/c", [TWO[0] * (TWO[0] == 1), TWO[1] * (TWO[1] == 2)])
    score(tmp_path, "--predictions", tmp_path / "in/masks")
    assert "labelled in one frame only" in capsys.readouterr().err


def test_masks_with_other_names_are_named(tmp_path):
    picture(tmp_path / "in/images/x.png")
    id_map(tmp_path / "in/masks/x_mask.png", TWO[0])
    assert "x_mask.png" in fails(score, tmp_path, "checkpoints/pixels.pt")


def test_a_score_of_the_training_samples_says_so(tmp_path, run, capsys):
    labelled_clip(tmp_path / "in/images", tmp_path / "in/masks", TWO)
    folder = run("--model", "slot_attention", "--data", "folder", "--data_dir", tmp_path / "in")
    evaluate.main([str(folder)])
    records.main([str(folder), "--out", str(tmp_path / "p.png")])
    lines = [line for line in capsys.readouterr().out.splitlines() if "training samples" in line]
    assert all(any(line.startswith(start) for line in lines) for start in ("discovery", "1 "))
    assert sum(line.startswith("FG-ARI") for line in lines) == 2  # after each of the two steps


def test_a_deep_or_transparent_photo_of_any_data_set_is_read_as_it_looks(tmp_path, monkeypatch):
    Image.fromarray(np.full((8, 8), 128 * 257, np.uint16)).save(tmp_path / "deep.png")
    Image.new("RGBA", (8, 8), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    clips = [data.Clip({"video": tmp_path / name}) for name in ("deep.png", "clear.png")]
    monkeypatch.setitem(prepare.DATASETS, "mine", prepare.DataSet(lambda *_: clips))
    read = [data.read(clip, "video").mean() * 255 for clip in loaded("mine", "train", tmp_path, tmp_path / "cache")]
    assert read == pytest.approx([128, 255])


# ---- Messages ----------------------------------------------------------------------------------


@pytest.mark.parametrize("flag, value", [("--refine", 20000), ("--height", 40000), ("--slots", 256)])
def test_a_size_that_cannot_fit_is_refused(run, flag, value):
    assert f"{flag} can be" in fails(run, flag, value)


def test_a_refused_download_names_the_ways_out(run, server):
    assert "--data_dir or a mirror with --data_url" in fails(run, "--data", "movi_e", "--data_url", server.url)


def test_a_term_that_is_nan_from_the_start_is_named(run, monkeypatch, tmp_path):
    monkeypatch.setattr(motok.Quantizer, "contrast", lambda _: torch.zeros(0).mean())
    message = fails(run)
    assert "term contrast" in message and "--lr" not in message and not (tmp_path / "run").exists()
