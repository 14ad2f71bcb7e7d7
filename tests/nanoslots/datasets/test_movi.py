"""MOVi, from its shards to clips."""

import socket

import numpy as np
import pytest
from PIL import Image

from nanoslots import cache, motion, toy
from nanoslots.datasets import movi
from tests.helpers.commands import fails, scores


def test_the_reader_equals_tfds_exactly(samples, tmp_path):
    expected = np.load(samples / "movi_tfds/expected.npz")
    keys = {"rgb": "video", "segment": "segmentations", "forward_flow": "forward_flow_px", "depth": "depth_units"}
    folders = [
        f for s in ("train", "val") for f in movi.folders("movi_e", s, samples / "movi_tfds", None, tmp_path, None)
    ]
    for folder, prefix in zip(folders, ["train/0", "train/1", "validation/0"], strict=True):
        for ours, theirs in keys.items():
            assert np.array_equal(np.load(folder / f"{ours}.npy"), expected[f"{prefix}/{theirs}"])
        moving, flow = np.load(folder / "moving.npy"), np.load(folder / "forward_flow.npy")
        assert np.array_equal(motion.moving_objects(flow[5]) > 0, moving[5, ..., 0] > 0)
    moving = np.load(folders[0] / "moving.npy")  # object 1 never moves, and 3 only from frame 12
    assert 1 not in moving and 3 not in moving[:12] and 3 in moving[12]


@pytest.mark.curves
def test_tfds_own_files_from_download_to_pictures(samples, server, run, tmp_path):
    server.root = samples / "movi_tfds"
    out = run(
        "--data",
        "movi_e",
        "--data_url",
        server.url,
        "--cache_dir",
        tmp_path,
        "--preset",
        "paper",
        "--steps",
        1,
        "--batch_size",
        1,
    )
    assert scores(out)["protocol"]["mask_size"] == "128x128" and Image.open(out / "masks.gif").n_frames == 24


def test_a_slice_is_downloaded_through_cuts_and_converted_once(movi_tree, server, run, tmp_path, capsys):
    server.cut = 30_000
    flags = "--data", "movi_e", "--data_url", server.url, "--cache_dir", tmp_path / "cache", "--train_samples", 2
    assert scores(run(*flags))["protocol"]["samples"] == 1 and "GB are free" in capsys.readouterr().out
    assert ("movi_e-train.tfrecord-00000-of-00002", 30_000) in server.requests
    assert not any("00001-of-00002" in name for name, _ in server.requests)
    server.requests.clear()
    for shard in list((tmp_path / "cache/downloads").rglob("*tfrecord*")):
        shard.unlink()
    run(*flags, name="again")
    assert server.requests == []


def test_a_tree_on_disk_is_used_and_left_as_it_is(movi_tree, server, tmp_path):
    before = sorted(server.root.rglob("*"))
    (first, *_) = movi.folders("movi_e", "train", server.root, server.url, tmp_path, None)
    assert server.requests == [] and sorted(server.root.rglob("*")) == before
    clip = toy.make_clip(0)
    assert np.load(first / "forward_flow.npy") == pytest.approx(clip["forward_flow"][:3].astype(float), abs=1e-3)
    assert np.array_equal(np.load(first / "moving.npy"), clip["segment"][:3] * (clip["segment"][:3] == 2))


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-9], lambda b: b"", lambda b: b"<html>" * 9, lambda b: b[:-99] + bytes([b[-99] ^ 1]) + b[-98:]],
)
def test_a_damaged_shard_is_named_every_time(movi_tree, server, run, damage):
    shard = movi_tree / "movi_e-train.tfrecord-00001-of-00002"
    shard.write_bytes(damage(shard.read_bytes()))
    for _ in range(2):
        assert shard.name in fails(run, "--data", "movi_e", "--data_dir", server.root, "--data_url", server.url)


def test_no_network(run, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        line = fails(run, "--data", "movi_e", "--data_url", url, "--cache_dir", tmp_path)
    assert url in line and "--data toy" in line


def test_a_full_disk_is_refused_before_any_shard(movi_tree, server, run, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "free_space", lambda _: 1000)
    assert "not enough disk" in fails(run, "--data", "movi_e", "--data_url", server.url, "--cache_dir", tmp_path)
    assert [name for name, _ in server.requests] == ["dataset_info.json"]
