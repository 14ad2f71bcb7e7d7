"""Video is read as a player shows it, or refused."""

import struct
from fractions import Fraction
from itertools import product

import av
import cv2
import numpy as np
import pytest

from nanoslots.media import frames, video
from nanoslots.prediction import objects
from tests.helpers.commands import segment
from tests.helpers.videos import RGB, WHOLE, encode, numbers, read_greys, write_video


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


@pytest.mark.parametrize(
    "name, kind",
    [("x.avi", None), ("x.mkv", None), ("x.ts", None), ("x.nut", None), ("x.bin", "mp4"), ("x", "matroska")],
)
def test_any_container_and_any_ending(tmp_path, capsys, name, kind):
    path = greys(tmp_path / name, kind=kind)
    (tmp_path / "notes.txt").write_text("FFmpeg would play this.\n" * 999)
    assert (
        read_greys(path) == WHOLE
        and list(frames.find(tmp_path, as_clips=True)) == [path]
        and not capsys.readouterr().err
    )
    list(objects.FrameRange(start=1, end=2).frames(path, taken := []))
    assert [number for number, _ in taken] == list(range(10, 20))


def test_timestamps_that_start_anew(tmp_path):
    (tmp_path / "twice.ts").write_bytes(greys(tmp_path / "x.ts").read_bytes() * 2)
    assert read_greys(tmp_path / "twice.ts") == [(t, t, t % 30) for t in range(60)]


def test_a_frame_that_is_shown_for_longer_is_no_loss(tmp_path, capsys):
    path = greys(tmp_path / "x.mp4", 4, times=[0, 1, 7, 8], options={"bf": "0"})
    assert read_greys(path) == [(0, 0, 0), (1, 1, 1), (2, 7, 2), (3, 8, 3)] and not capsys.readouterr().err


@pytest.mark.parametrize("turns, mirrored", list(product(range(4), [False, True])))
def test_every_display_matrix(tmp_path, turns, mirrored):
    stored = next(frames.read(path := greys(tmp_path / "x.mp4", 2)))
    shown = np.rot90(stored[:, ::-1] if mirrored else stored, -turns)
    # The file's matrix takes a row (x, y) to its place on the screen, where y points down.
    (a, b), (c, d) = np.diag([-1 if mirrored else 1, 1]) @ np.linalg.matrix_power([[0, 1], [-1, 0]], turns) << 16
    content, at = bytearray(path.read_bytes()), path.read_bytes().index(b"tkhd") + 44
    content[at : at + 20] = struct.pack(">5i", a, b, 0, c, d)
    path.write_bytes(content)
    assert np.array_equal(next(frames.read(path)), shown)


def test_lost_frames_are_named_and_the_others_keep_their_numbers(tmp_path, capsys):
    path = greys(tmp_path / "x.mp4", options={"g": "1"})
    content = bytearray(path.read_bytes())
    with av.open(str(path)) as file:
        for packet in list(file.demux())[10:12]:
            content[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(content)
    kept = [t for t in range(30) if t not in (10, 11)]
    assert (
        read_greys(path) == [WHOLE[t] for t in kept] and "2 frames are lost, from number 10" in capsys.readouterr().err
    )
    segment(path, "--out", tmp_path)
    assert sorted(int(file.stem) for file in (tmp_path / "x").iterdir()) == kept


@pytest.mark.parametrize("name", ["x.mp4", "x.mkv", "x.avi"])
def test_a_video_that_is_cut_short_says_so(tmp_path, capsys, name):
    content = greys(path := tmp_path / name, options={"g": "1"}).read_bytes()
    path.write_bytes(content[: len(content) * 2 // 3])
    assert 10 < len(read_greys(path)) < 25 and f"warning: {path}: " in capsys.readouterr().err


@pytest.mark.parametrize("curve", [1, 16, 18])
def test_hdr_is_named(tmp_path, capsys, curve):
    read_greys(greys(tmp_path / "x.mp4", 2, color_trc=curve))
    assert ("is HDR" in capsys.readouterr().err) == (curve > 1)


@pytest.mark.parametrize("ending", ["3gp", "m2ts"])
def test_more_kinds_of_video(tmp_path, ending):
    """Two frames make a video under any ending. With one frame, or with damage, only the ending says so."""
    kind = {"3gp": "3gp", "m2ts": "mpegts"}[ending]
    whole, single = (encode(tmp_path / f"{count}.{ending}", range(0, 4 * count, 4), kind) for count in (6, 1))
    (damaged := tmp_path / f"x.{ending}").write_bytes(b"no video")
    assert list(frames.find(tmp_path, as_clips=True)) == [single, whole, damaged]
    assert numbers(frames.read(whole)) == list(range(6)) and numbers(frames.read(single)) == [0]


def test_a_headers_frame_count_is_only_a_hint(tmp_path, capfd):
    write_video(path := tmp_path / "x.avi", RGB)
    content = bytearray(path.read_bytes())
    at = content.index(b"strh") + 40  # the stream's length in frames
    content[at : at + 4] = (50_000).to_bytes(4, "little")
    path.write_bytes(content)
    assert cv2.VideoCapture(str(path)).get(cv2.CAP_PROP_FRAME_COUNT) == 50_000
    assert len(list(frames.read(path, limit=12))) == 12 and "damaged" not in capfd.readouterr().err


def test_a_phones_video_is_turned_upright(tmp_path):
    write_video(path := tmp_path / "x.mp4", RGB[:2, :40])
    flat, content = next(frames.read(path)), bytearray(path.read_bytes())
    at = content.index(b"tkhd") + 44  # the track's matrix, here set to a quarter turn clockwise
    content[at : at + 20] = np.array([0, 65536, 0, -65536, 0], ">i4").tobytes()
    path.write_bytes(content)
    assert np.array_equal(next(frames.read(path)), np.rot90(flat, -1))


def test_interlaced_and_anamorphic_video(tmp_path):
    read = list(frames.read(encode(tmp_path / "x.mp4", [0, 4, 8], aspect=Fraction(4, 3), flags="+ilme+ildct")))
    assert numbers(read) == [0, 1, 2] and read[0].shape == (32, 64, 3)


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_a_written_video_is_read_even_with_a_latin_1_tag(tmp_path):
    with video.writer(path := tmp_path / "x.mp4", 10) as append:
        for t in range(3):
            append(np.full((32, 48, 3), 20 * (t + 1), np.uint8))
    assert b"VideoHandler" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert numbers(frames.read(path)) == [0, 1, 2]
