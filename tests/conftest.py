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
from huggingface_hub import hf_hub_download
from huggingface_hub.utils import LocalEntryNotFoundError
from hypothesis import settings
from PIL import Image
from safetensors.torch import save_file

import train
from baselines import dinosaur_resnet
from nanoslots import prepare, visualize
from nanoslots.datasets import download

ROOT = Path(__file__).parent.parent
TINY = "--steps 2 --batch_size 2 --device cpu".split()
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
def no_curves(request, monkeypatch):
    """Plotting takes longer than a test's training, so only the tests marked `curves` do it."""
    if not request.node.get_closest_marker("curves"):
        monkeypatch.setattr(visualize, "curves", lambda log, out: None)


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
        train.main([*TINY, *few, "--out", str(tmp_path / name), *map(str, flags)])
        return tmp_path / name

    return start


def fails(function, *arguments):
    """The one line with which a command gives up."""
    with pytest.raises(SystemExit) as stop:
        function(*arguments)
    assert stop.value.code.startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code


def from_hub(repository, file="model.safetensors"):
    """A file of the hub. The test is skipped if there is no way to the hub, and fails on any other error."""
    try:
        return hf_hub_download(repository, file)
    except LocalEntryNotFoundError:
        pytest.skip(f"needs a network, to download {repository}")


def loaded(name, split, root, cache_dir, limit=None, size=(32, 32), names=(), motion="none", url=None, left_out=None):
    """A data set's clips. The list `left_out` gets the causes."""
    source = prepare.Source(name, str(root), url or "http://127.0.0.1:9", str(cache_dir))
    clips = prepare.load(source, prepare.Wanted(split, limit, list(names), size, motion))
    if left_out is not None:
        left_out += source.left_out
    return clips


def as_eq_2(decoder, slots, positions):
    """DINOSAUR's MLP decoder, written as its paper has it."""
    x = slots[:, :, None] + positions
    for layer in [decoder.first, *decoder.middle]:
        x = layer(x).relu()
    masks = decoder.alpha(x).softmax(dim=1)
    return (decoder.feature(x) * masks).sum(dim=1), masks[..., 0]


def scores(folder):
    return json.loads((folder / "metrics.json").read_text())


def picture(path, height=40, width=60, seed=0):
    """Save a smooth random RGB image, and return it."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    image = Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return image


def id_map(path, ids, palette=False):
    image = Image.fromarray(ids)
    if palette:
        image.putpalette(bytes(range(256)) * 3)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def vit_weights(dim=64, patch=16, depth=2):
    """A random ViT under the key names of timm and of the original DINO files."""
    layers = {"patch_embed.proj": (dim, 3, patch, patch), "norm": (dim,)}
    for i in range(depth):
        block = {"norm1": (dim,), "norm2": (dim,), "attn.qkv": (3 * dim, dim), "attn.proj": (dim, dim)}
        block |= {"mlp.fc1": (4 * dim, dim), "mlp.fc2": (dim, 4 * dim)}
        layers |= {f"blocks.{i}.{name}": shape for name, shape in block.items()}
    weights = {"cls_token": torch.randn(1, 1, dim), "pos_embed": torch.randn(1, 1 + (224 // patch) ** 2, dim) * 0.1}
    for name, shape in layers.items():
        weights[f"{name}.weight"] = torch.randn(shape) * 0.05 + (len(shape) == 1)
        weights[f"{name}.bias"] = torch.randn(shape[0]) * 0.05
    return weights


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
