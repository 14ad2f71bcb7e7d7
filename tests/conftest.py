"""The fixtures that several test files use. Plain functions are in helpers/."""

import importlib
import json
import os
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from hypothesis import settings
from safetensors.torch import save_file

import train
from baselines import dinosaur_resnet
from nanoslots import toy, visualize
from nanoslots.datasets import download
from nanoslots.lab import experiments, explain
from nanoslots.training import pictures
from tests.helpers.commands import TINY
from tests.helpers.models import vit_weights
from tests.helpers.movi_shards import TREE, record
from tests.helpers.pictures import CROWD, SQUARE, TWO, WIDE, id_map, picture, write_clip
from tests.helpers.project import ROOT

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
# The tests run side by side, and their models are too small to gain from a second thread.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell makes its background jobs ignore Ctrl-C


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, home):
    """Seeded, with no pauses between retries, and with the default cache outside the user's own."""
    torch.manual_seed(0)
    monkeypatch.setattr(download, "PAUSES", (0,) * 5)
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")))
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("USERPROFILE", str(home))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(autouse=True)
def no_accelerator(monkeypatch):
    """GitHub's Macs report MPS but cannot allocate on it. This is for code that names no device, as the docs'."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


@pytest.fixture(autouse=True)
def no_curves(request, monkeypatch):
    """curves.png and masks.gif take longer than a test's training, so only the tests marked `curves` draw them."""
    if not request.node.get_closest_marker("curves"):
        monkeypatch.setattr(visualize, "curves", lambda log, out: None)
        monkeypatch.setattr(pictures, "Album", lambda model, with_gif, album=pictures.Album: album(model, False))


@pytest.fixture
def timm(monkeypatch):
    for part in ".ops .ops.misc .transforms .transforms.functional .datasets .models.feature_extraction".split() + [""]:
        monkeypatch.setitem(sys.modules, f"torchvision{part}", MagicMock())  # timm imports it; its models do not use it
    return pytest.importorskip("timm", reason="needs timm: pip install --no-deps timm")


@pytest.fixture
def samples():
    path = ROOT.parent / "shared" / "samples"
    if not path.exists():
        pytest.skip("needs real sample data in ../shared/samples")
    return path


@pytest.fixture
def run(tmp_path):
    """Train for a moment with these flags. Returns the run's folder."""

    def start(*flags, name="run"):
        few = [] if "--data_dir" in flags or "--data_url" in flags else ["--train_samples", "6", "--val_samples", "2"]
        train.main([*TINY, *few, "--eval_every", "99", "--out", str(tmp_path / name), *map(str, flags)])
        return tmp_path / name

    return start


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("encoder") / "vit.safetensors"
    save_file(vit_weights(), path)
    return str(path)


@pytest.fixture(scope="session")
def fine_encoder(tmp_path_factory):
    torch.manual_seed(0)
    save_file(vit_weights(patch=4, depth=1), path := tmp_path_factory.mktemp("vit") / "vit.safetensors")
    return path


@pytest.fixture(scope="session")
def resnet50(tmp_path_factory):
    """A file of random weights for the three stages in use."""
    torch.manual_seed(0)
    layers = {"conv1": torch.nn.Conv2d(3, 64, 7, bias=False), "bn1": torch.nn.BatchNorm2d(64)}
    for n, sizes in enumerate([(64, 64, 3, 1), (256, 128, 4, 2), (512, 256, 6, 2)], 1):
        layers[f"layer{n}"] = dinosaur_resnet.stage(*sizes)
    path = tmp_path_factory.mktemp("resnet") / "resnet.safetensors"
    save_file(torch.nn.ModuleDict(layers).state_dict(), path)
    return str(path)


@pytest.fixture
def server(tmp_path):
    """A loopback file server. It cuts every answer after `cut` bytes, and can be told to ignore ranges."""
    state = SimpleNamespace(root=tmp_path / "served", cut=None, ranges=True, requests=[])
    state.root.mkdir()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            file = state.root / self.path.lstrip("/")
            if not file.is_file():
                return self.send_error(404)
            start = int(self.headers["Range"][6:-1]) * state.ranges
            state.requests.append((file.name, start))
            body = file.read_bytes()[start:]
            self.send_response(206 if state.ranges else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            try:
                self.wfile.write(body[: state.cut])
            except ConnectionError:
                pass  # the client has read what it wanted

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{http.server_port}"
        yield state
        http.shutdown()


@pytest.fixture
def rows(monkeypatch):
    """A figure's panels, in place of the figure."""
    monkeypatch.setattr(explain, "sheet", lambda rows: list(rows.values()))
    monkeypatch.setattr(experiments, "sheet", explain.sheet)


@pytest.fixture
def npy_labels(tmp_path):
    def write(change=lambda ids: ids, name="segment", frames=4, clips=1):
        for n, split in np.ndindex(clips, 2):
            (folder := tmp_path / "npy" / ["train", "val"][split] / str(n)).mkdir(parents=True, exist_ok=True)
            arrays = {key: array[np.arange(frames) % 12] for key, array in toy.make_clip(0).items()}
            for key, array in (arrays | ({name: change(arrays[name])} if n == 0 else {})).items():
                np.save(folder / key, array)
        return "--data", "npy", "--data_dir", tmp_path / "npy"

    return write


@pytest.fixture
def davis_root(tmp_path):
    root = tmp_path / "davis/DAVIS"
    (root / "ImageSets/2017").mkdir(parents=True)
    for seed, (name, split) in enumerate({"bear": "train", "cow": "val"}.items()):
        write_clip(root / "JPEGImages/480p" / name, root / "Annotations_unsupervised/480p" / name, seed)
        (root / f"ImageSets/2017/{split}.txt").write_text(f"{name}\n")
    return root


@pytest.fixture
def student(tmp_path, monkeypatch):
    """Copy slot_attention.py with these replacements, and register it as --model mine."""

    def make(*edits, file="slot_attention.py"):
        source = (ROOT / file).read_text("utf-8")
        for old, new in edits:
            assert old in source
            source = source.replace(old, new, 1)
        (tmp_path / "mine.py").write_text(source, "utf-8")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "mine", raising=False)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        monkeypatch.setitem(train.MODELS, "mine", importlib.import_module("mine"))

    return make


@pytest.fixture
def mask_folders(tmp_path):
    """Write masks of three frames under these folders. Gives the flags that score perfect predictions."""

    def write(**masks):
        for stem in ("00100", "00105", "00110"):
            picture(tmp_path / f"d/images/c/{stem}.jpg")
            id_map(tmp_path / f"p/c/{stem}.png", TWO)
            for name, ids in masks.items():
                id_map(tmp_path / f"d/{name}/c/{stem}.png", ids)
        return "--data", "folder", "--data_dir", tmp_path / "d", "--predictions", tmp_path / "p"

    return write


@pytest.fixture
def movi_tree(server):
    folder, splits = server.root / TREE, []
    folder.mkdir(parents=True)
    for split, shards in {"train": [[0, 1], [2]], "validation": [[3]], "test": [[4]]}.items():
        for i, seeds in enumerate(shards):
            (folder / f"movi_e-{split}.tfrecord-{i:05d}-of-{len(shards):05d}").write_bytes(b"".join(map(record, seeds)))
        splits.append({"name": split, "numBytes": "300000", "shardLengths": [str(len(seeds)) for seeds in shards]})
    (folder / "dataset_info.json").write_text(json.dumps({"splits": splits}))
    return folder


@pytest.fixture
def coco(tmp_path):
    root, images = tmp_path / "coco", [{"id": i, "file_name": f"{i}.jpg", "height": 40, "width": 60} for i in range(3)]
    for i in range(3):
        picture(root / f"train2017/{i}.jpg", seed=i).convert("L").save(root / f"train2017/{i}.jpg")
        picture(root / f"val2017/{i}.jpg", seed=i)
    things = [SQUARE | {"image_id": 0}, WIDE | {"image_id": 0}, CROWD | {"image_id": 0}, WIDE | {"image_id": 1}]
    (root / "annotations").mkdir()
    (root / "annotations/instances_val2017.json").write_text(json.dumps({"images": images, "annotations": things}))
    return root


@pytest.fixture
def voc(tmp_path):
    root, ids = tmp_path / "voc/VOCdevkit/VOC2012", np.zeros((40, 60), np.uint8)
    ids[4:26, 9:31], ids[5:25, 10:30] = 255, 1
    for name in "ab":
        picture(root / f"JPEGImages/{name}.jpg")
    id_map(root / "SegmentationObject/b.png", ids, palette=True)
    id_map(root / "SegmentationClass/b.png", ids | 6 * (ids > 0).astype(np.uint8), palette=True)
    box = "<bndbox><xmin>11</xmin><ymin>6</ymin><xmax>30</xmax><ymax>25</ymax></bndbox>"
    xml = f"<annotation><object><difficult>1</difficult>{box}<part>{box}</part></object></annotation>"
    for name, text in {
        "ImageSets/Segmentation/train.txt": "a\r\nb\r\n",
        "ImageSets/Segmentation/val.txt": "b",
        "Annotations/b.xml": xml,
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return tmp_path / "voc"


@pytest.fixture
def npy_clips(tmp_path):
    for seed, split in enumerate(["train", "train", "val"]):
        (folder := tmp_path / "npy" / split / f"video-{seed}").mkdir(parents=True)
        for name, array in toy.make_clip(seed).items():
            np.save(folder / name, array[:4, :48].astype(float if array.dtype.kind == "f" else np.uint8))
    (tmp_path / "npy/train/.DS_Store").touch()
    return tmp_path / "npy"
