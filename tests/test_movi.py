import io
import json
import shutil
import socket
import struct
import zipfile

import numpy as np
import pytest
import torch
from conftest import ROOT, fails, scores
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import evaluate
import metrics
from nanoslots import cache, checkpoint, motion, toy
from nanoslots.datasets import download, movi, tfrecord

TREE = "movi_e/128x128/1.0.0"

# A plain writer of the format, from its specification.


def slow_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def varint(n):
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)


def field(number, content):
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def feature(value):
    if isinstance(value, list):
        return field(1, b"".join(field(1, item) for item in value))
    if value.dtype.kind == "f":
        return field(2, field(1, value.astype("<f4").tobytes()))
    return field(3, field(1, b"".join(map(varint, value.ravel().tolist()))))


def png(array):
    Image.fromarray(array.squeeze()).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def record(seed):
    clip = {name: array[:3] for name, array in toy.make_clip(seed).items()}
    content = {
        "video": [png(x) for x in clip["rgb"]],
        "segmentations": [png(x) for x in clip["segment"]],
        "depth": [png((x.astype(float) * 6553.5).astype(np.uint16)) for x in clip["depth"]],
        "forward_flow": ((clip["forward_flow"].astype(float) + 8) / 16 * 65535).astype(int),
        "metadata/depth_range": np.array([0.0, 10]),
        "metadata/forward_flow_range": np.array([-8.0, 8]),
        "instances/velocities": np.ones((6, 3, 3)) * (np.arange(6) == 1)[:, None, None],
    }
    payload = field(1, b"".join(field(1, field(1, k.encode()) + field(2, feature(v))) for k, v in content.items()))
    size = struct.pack("<Q", len(payload))
    return size + tfrecord.checksum(size) + payload + tfrecord.checksum(payload)


@pytest.fixture
def tree(server):
    folder, splits = server.root / TREE, []
    folder.mkdir(parents=True)
    for split, shards in {"train": [[0, 1], [2]], "validation": [[3]], "test": [[4]]}.items():
        for i, seeds in enumerate(shards):
            (folder / f"movi_e-{split}.tfrecord-{i:05d}-of-{len(shards):05d}").write_bytes(b"".join(map(record, seeds)))
        splits.append({"name": split, "numBytes": "300000", "shardLengths": [str(len(seeds)) for seeds in shards]})
    (folder / "dataset_info.json").write_text(json.dumps({"splits": splits}))
    return folder


@given(st.binary(min_size=4, max_size=300))
def test_crc(data):
    crc = slow_crc(data)
    assert int.from_bytes(tfrecord.checksum(data), "little") == ((crc >> 15) + (crc << 17) + 0xA282EAD8) % 2**32


@given(st.lists(st.integers(0, 2**62)))
def test_varints(values):
    assert tfrecord.varints(np.frombuffer(b"".join(map(varint, values)), np.uint8)).tolist() == values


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


def test_a_slice_is_downloaded_through_cuts_and_converted_once(tree, server, run, tmp_path, capsys):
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


def test_a_tree_on_disk_is_used_and_left_as_it_is(tree, server, tmp_path):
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
def test_a_damaged_shard_is_named_every_time(tree, server, run, damage):
    shard = tree / "movi_e-train.tfrecord-00001-of-00002"
    shard.write_bytes(damage(shard.read_bytes()))
    for _ in range(2):
        assert shard.name in fails(run, "--data", "movi_e", "--data_dir", server.root, "--data_url", server.url)


def test_no_network(run, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        line = fails(run, "--data", "movi_e", "--data_url", url, "--cache_dir", tmp_path)
    assert url in line and "--data toy" in line


def test_a_full_disk_is_refused_before_any_shard(tree, server, run, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "free_space", lambda _: 1000)
    assert "not enough disk" in fails(run, "--data", "movi_e", "--data_url", server.url, "--cache_dir", tmp_path)
    assert [name for name, _ in server.requests] == ["dataset_info.json"]


@pytest.mark.parametrize("ranges", [True, False])
def test_an_earlier_part_is_continued(server, tmp_path, ranges):
    server.ranges, content = ranges, np.random.default_rng(0).bytes(5000)
    (server.root / "f").write_bytes(content)
    (tmp_path / "f.part").write_bytes(content[:1234])
    download.fetch(f"{server.url}/f", tmp_path / "f")
    assert (tmp_path / "f").read_bytes() == content and server.requests[-1] == ("f", 1234 * ranges)


def test_part_of_a_zip(server, tmp_path):
    with zipfile.ZipFile(server.root / "a.zip", "w") as archive:
        for name in ["other/0", "x/1", "x/../../2", "x/3"]:
            archive.writestr(name, name * 9000)
    download.unzip(f"{server.url}/a.zip", tmp_path / "out", "x/", 2)
    assert {p.name: p.read_text()[:3] for p in (tmp_path / "out").iterdir()} == {"1": "x/1", "2": "x/."}
    shutil.copy(__file__, server.root / "b.zip")
    with pytest.raises(ValueError, match="b.zip is damaged"):
        download.unzip(f"{server.url}/b.zip", tmp_path / "out", "x/")


def test_motoks_own_protocol_scores_the_test_split_on_the_attentions_grid(tree, server, tmp_path):
    shipped, flags = ROOT / "tests/format1/toy.pt", ["--data", "movi_e", "--protocol", "motok", "--device", "cpu"]
    evaluate.main([str(x) for x in (shipped, *flags, "--data_dir", server.root, "--json", tmp_path / "r.json")])
    report, clip = json.loads((tmp_path / "r.json").read_text())["discovery"], toy.make_clip(4)
    assert (report["protocol"]["split"], report["protocol"]["mask_size"]) == ("test", "16x16")
    model, _ = checkpoint.load_model(shipped)
    masks = model({"video": torch.from_numpy(clip["rgb"][None, :3]).movedim(4, 2) / 255})["masks"]
    assert report["fg_ari"] == pytest.approx(
        100 * metrics.fg_ari(masks.argmax(2), clip["segment"][:3, ::4, ::4]), abs=0.01
    )
