"""Video and deep photos are read as a player shows them, or refused."""

import os
import sys
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from conftest import picture
from PIL import Image
from test_own_files import segment

from nanoslots.datasets import folders
from nanoslots.media import footage, imaging, mask_rule, video
from nanoslots.prediction import objects


def encode(path, times, kind="mp4", aspect=1, **options):
    """Frame t is a flat grey of 20 (t + 1), shown at times[t] hundredths of a second."""
    with open(path, "wb") as file, av.open(file, "w", format=kind) as container:
        stream = container.add_stream("libx264", 25, options)
        stream.codec_context.width, stream.codec_context.height = 48, 32
        stream.codec_context.sample_aspect_ratio, stream.codec_context.time_base = Fraction(aspect), Fraction(1, 100)
        for t, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(np.full((32, 48, 3), 20 * (t + 1), np.uint8), "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 100)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def numbers(frames):
    return [round(frame.mean() / 20) - 1 for frame in frames]


def test_interlaced_and_anamorphic_video(tmp_path):
    frames = list(footage.frames(encode(tmp_path / "x.mp4", [0, 4, 8], aspect=Fraction(4, 3), flags="+ilme+ildct")))
    assert numbers(frames) == [0, 1, 2] and frames[0].shape == (32, 64, 3)


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_a_written_video_is_read_even_with_a_latin_1_tag(tmp_path):
    with video.writer(path := tmp_path / "x.mp4", 10) as append:
        for t in range(3):
            append(np.full((32, 48, 3), 20 * (t + 1), np.uint8))
    assert b"VideoHandler" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert numbers(footage.frames(path)) == [0, 1, 2]


@pytest.mark.parametrize("ending", ["mp4", "ts", "gif"])
def test_start_and_end_are_the_files_own_times(tmp_path, ending):
    path, times = tmp_path / f"x.{ending}", [0, 150, 160, 200, 210, 290, 300]
    if ending == "gif":
        first, *rest = (Image.new("L", (48, 32), 20 * (t + 1)) for t in range(7))
        first.save(path, save_all=True, append_images=rest, duration=[*(10 * np.diff(times)).tolist(), 100])
    else:
        encode(path, times, {"ts": "mpegts"}.get(ending, ending))
    assert numbers(objects.Part(start=2, end=3).frames(path, [])) == [3, 4, 5]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid such names")
@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9.mp4"), "2024-05-01T12:30:00.mp4"])
def test_odd_names_in_and_h264_out(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    segment(encode(name, [0, 4]), "--out", ".")
    with open(name.replace(".mp4", "_overlay.mp4"), "rb") as file, av.open(file) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.codec_context.pix_fmt, stream.frames) == ("h264", "yuv420p", 2)


@pytest.mark.parametrize("names", ["0 0.25 0.5 1.0 1.25 10.5", "t_0.05 t_0.10 t_0.50", "take1.2 take1.9 take1.10"])
def test_frames_named_by_their_second_are_in_order(tmp_path, names):
    for name in names.split():
        (tmp_path / f"{name}.png").touch()
    assert [path.stem for path in footage.listing(tmp_path)] == names.split()


def test_masks_can_keep_their_frames_names(tmp_path):
    for t in range(100, 120, 5):
        picture(tmp_path / f"c/{t:05d}.jpg")
    segment(tmp_path / "c", "--out", tmp_path / "out", "--keep_names", "--stride", 2, "--start", 0.01)
    assert sorted(path.name for path in (tmp_path / "out/c").iterdir()) == ["00105.png", "00115.png"]


@pytest.mark.parametrize("ending", ["png", "tif"])
def test_ten_bits_a_colour_in_sixteen(tmp_path, ending):
    rgb = np.array(picture(tmp_path / "clean.png")).astype(np.uint16)
    cv2.imwrite(str(file := tmp_path / f"x.{ending}"), rgb[..., ::-1] * 257)
    assert np.array_equal(imaging.read_photo(file), rgb)
    cv2.imwrite(str(file), rgb * 4)
    for read in (imaging.read_photo, mask_rule.read):
        with pytest.raises(ValueError, match=f"x.{ending}: it has 16 bits"):
            read(file)


@pytest.mark.parametrize(
    "values", [np.float32([0, 3.5]), np.float32([-1, 1]), np.float32([0, np.nan]), np.int32([0, 2**20])]
)
def test_a_tiff_with_no_clear_white_is_refused(tmp_path, values):
    Image.fromarray(values[None]).save(tmp_path / "x.tif")
    with pytest.raises(ValueError, match="white is unclear"):
        imaging.read_photo(tmp_path / "x.tif")


def test_a_new_reader_does_not_trust_the_old_ones_cache(tmp_path, monkeypatch):
    path = encode(tmp_path / "x.mp4", [0, 4, 8])
    with monkeypatch.context() as old:
        old.setattr(footage, "VERSION", 0)
        old.setattr(footage, "frames", lambda *_: [np.zeros((8, 8, 3), np.uint8)])
        assert len(folders.convert(path, [], (8, 8), tmp_path).frames) == 1
    assert len(folders.convert(path, [], (8, 8), tmp_path).frames) == 3
