import numpy as np
import pytest
from conftest import picture

import predict
from nanoslots.media import results


def segment(source, out):
    predict.main(["checkpoints/shapes.pt", str(source), "--out", str(out), "--overwrite", "--device", "cpu"])


@pytest.mark.parametrize("theirs", ["shot/render.png", "shot/00000.png", "shot_cutouts/cat.png", "shot_overlay.gif"])
def test_overwrite_spares_a_users_pictures_under_a_results_name(tmp_path, theirs):
    frames = [picture(tmp_path / "frame.png", seed=seed) for seed in range(2)]
    frames[0].save(tmp_path / "shot.gif", save_all=True, append_images=frames[1:])
    picture(tmp_path / "out" / theirs)
    before = (tmp_path / "out" / theirs).read_bytes()
    segment(tmp_path / "shot.gif", tmp_path / "out")
    assert (tmp_path / "out" / theirs).read_bytes() == before
    assert len(list(tmp_path.glob("out/shot_2/*.png"))) == 2


def test_overwrite_replaces_our_id_map_and_not_a_photo_of_that_name(tmp_path):
    picture(tmp_path / "x.jpg")
    picture(tmp_path / "out" / "x.png")
    for _ in range(2):
        segment(tmp_path / "x.jpg", tmp_path / "out")
    assert {file.name: results.is_id_map(file) for file in tmp_path.glob("out/*.png")} == {
        "x.png": False,
        "x_2.png": True,
    }


def test_an_id_map_of_16_bits_is_known_as_ours(tmp_path):
    results.save_ids(np.array([[0, 300]]), tmp_path / "ids.png")
    assert results.is_ours(tmp_path)
