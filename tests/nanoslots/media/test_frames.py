"""What counts as a clip, and its frames in order."""

from itertools import product

import numpy as np
import pytest
from PIL import Image

import data
from nanoslots import toy, visualize
from nanoslots.datasets import folders
from nanoslots.media import frames
from tests.helpers.commands import fails, score_folder, segment
from tests.helpers.pictures import TWO_BOXES, labelled_clip, picture
from tests.helpers.videos import RGB, WHOLE, read_greys, write_video


def test_a_tiff_of_several_pages_is_a_clip_unless_one_is_a_thumbnail(tmp_path):
    first, *rest = (Image.new("L", (8, 32), 8 * t) for t in range(3))
    first.save(tmp_path / "stack.tif", save_all=True, append_images=rest)
    first.save(tmp_path / "photo.tif", save_all=True, append_images=[first.resize((2, 8))])
    assert read_greys(tmp_path / "stack.tif") == WHOLE[:3] and frames.is_photo(tmp_path / "photo.tif")


def test_a_folder_that_mixes_series_is_no_clip(tmp_path, run):
    for t, kind in product(range(3), ["rgba", "depth"]):
        picture(tmp_path / f"in/{kind}_{t}.png")
    assert "depth_#.png, rgba_#.png" in fails(segment, tmp_path / "in", "--out", tmp_path / "out")
    assert "mixes" in fails(run, "--data", "folder", "--data_dir", tmp_path / "in")


def test_clips_whose_folders_have_one_name_go_by_their_parents(tmp_path):
    for clip in "ab":
        labelled_clip(tmp_path / f"in/{clip}/images", tmp_path / f"in/{clip}/masks", TWO_BOXES)
    segment(tmp_path / "in", "--out", tmp_path / "out")
    assert (tmp_path / "out/b/00001.png").exists()
    assert score_folder(tmp_path, "--predictions", tmp_path / "out")["protocol"]["samples"] == 2
    (tmp_path / "c/img1").mkdir(parents=True)
    assert list(frames.clip_names([tmp_path / "c/img1"]).values()) == ["c"]


def test_a_gif_cut_anywhere_is_read_or_named(tmp_path):
    visualize.write_gif(tmp_path / "whole.gif", toy.make_clip(0)["rgb"][:2, :4, :4])
    content = (tmp_path / "whole.gif").read_bytes()
    for size in range(0, len(content), 3):
        (tmp_path / "cut.gif").write_bytes(content[:size])
        try:
            assert list(frames.read(tmp_path / "cut.gif"))
        except ValueError as error:
            assert "cut.gif" in str(error)


def test_size_limits(tmp_path, run, monkeypatch):
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    assert "64 megapixels" in fails(segment, tmp_path / "huge.png", "--out", tmp_path / "out")
    monkeypatch.setattr(folders, "MAX_FRAMES", 5)
    write_video(tmp_path / "long.mp4", toy.make_clip(0)["rgb"])
    assert "past the limit of 5" in fails(run, "--data", "folder", "--data_dir", tmp_path / "long.mp4")


@pytest.mark.parametrize("names", ["0 0.25 0.5 1.0 1.25 10.5", "t_0.05 t_0.10 t_0.50", "take1.2 take1.9 take1.10"])
def test_frames_named_by_their_second_are_in_order(tmp_path, names):
    for name in names.split():
        (tmp_path / f"{name}.png").touch()
    assert [path.stem for path in data.listing(tmp_path)] == names.split()


@pytest.mark.parametrize("ending", ["webp", "png"])
def test_animations_are_clips(tmp_path, ending):
    first, *rest = map(Image.fromarray, RGB[:3])
    first.save(path := tmp_path / f"x.{ending}", save_all=True, append_images=rest, lossless=True, duration=50)
    assert list(frames.find(tmp_path, as_clips=True)) == [path] and frames.frame_rate(path) == 20
    assert np.array_equal(list(frames.read(path)), RGB[:3])
