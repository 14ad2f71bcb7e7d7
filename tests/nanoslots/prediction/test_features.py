"""The cache of a frozen encoder's features."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.testing import assert_close

import data
import dinosaur
import train
from nanoslots import cache, checkpoint
from nanoslots.prediction import features
from tests.helpers.commands import scores
from tests.helpers.models import small_dinosaur, small_dinosaur_plus, vit_weights
from tests.helpers.pictures import picture


@pytest.mark.parametrize("supervised", [False, True])
def test_only_a_supervised_vit_is_cut_short_and_its_cache_knows(tmp_path, supervised):
    head = {"head.weight": torch.zeros(10, 64)} if supervised else {}
    save_file(vit_weights(depth=3) | head, file := tmp_path / "vit.safetensors")
    picture(tmp_path / "a.png", 64, 64)
    found = []
    for block in (0, 2):
        model, clip = small_dinosaur_plus(str(file), supervised_block=block), data.Clip({"video": tmp_path / "a.png"})
        features.attach(model, [clip], (64, 64), tmp_path)
        found.append(clip.read("features").float())
    second = F.layer_norm(model.frozen(clip.read("video"), depth=2), [64])
    assert_close(found[1], second if supervised else found[0], atol=5e-3, rtol=0)


def test_cached_features_equal_live_ones_and_never_go_stale(encoder, tmp_path):
    save_file(vit_weights(depth=1), other := tmp_path / "other.safetensors")
    picture(tmp_path / "a.png")
    for changes in [{}, {"final_norm": False}, {"size": (32, 48)}, {"encoder": str(other)}, {"photo": 1}]:
        if changes.pop("photo", None):
            picture(tmp_path / "a.png", seed=1)
        size, clips = changes.pop("size", (64, 64)), [data.Clip({"video": tmp_path / "a.png"})]
        model = small_dinosaur(**{"encoder": encoder} | changes)
        places = partial(features.places, model, size, tmp_path)
        data.store_features(model, clips, ["features", "features_mirrored"], size, places)
        cached, live = (data.Batches(clips, [name], size, 6, flip=True)[0][name] for name in ("features", "video"))
        assert len(live.unique(dim=0)) == 2  # mirrored and not
        assert_close(cached.float(), model.encode(live), atol=1e-3, rtol=1e-3)


def test_features_are_live_when_the_disk_is_full(encoder, run, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(cache, "free_space", lambda _: 0)
    out = run("--model", "dinosaur", "--encoder", encoder, "--cache_dir", tmp_path)
    assert "computed live" in capsys.readouterr().out and not list(tmp_path.glob("features/*/*.npy"))
    assert "k_means" in scores(out) and not any("frozen" in name for name in checkpoint.load(out)["weights"])


PHOTOS = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
EDITS = {
    "a tenth of a percent": lambda encode, video: 1.001 * encode(video),
    "only where it is black": lambda encode, video: encode(video.masked_fill(video < 0.004, 1.0)),
    "mirrored": lambda encode, video: encode(video.flip(-1)),
}


def variant(encoder, edit):
    class Variant(dinosaur.Dinosaur):
        def encode(self, video):
            return edit(super().encode, video)

    return Variant(encoder=encoder, slots=3, dim=16, decoder="mlp", layers=2, hidden=16, height=32, width=32)


def first_loss(encoder, edit, out, cache_dir):
    flags = dict(data=PHOTOS, steps=1, batch_size=4, device="cpu", out=out, cache_dir=cache_dir)
    train.fit(model=lambda: variant(encoder, edit), **flags)
    return checkpoint.load(out)["log"][0]["loss"]


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edited_encoder_never_gets_the_plain_ones_features(tmp_path, encoder, edit):
    plain = first_loss(encoder, lambda encode, video: encode(video), tmp_path / "plain", tmp_path / "shared")
    after_plain = first_loss(encoder, edit, tmp_path / "after", tmp_path / "shared")
    assert after_plain == first_loss(encoder, edit, tmp_path / "alone", tmp_path / "own") != plain


def test_features_with_noise_or_learned_weights_are_not_cached(encoder):
    scale = torch.ones((), requires_grad=True)
    assert data.has_fixed_features(variant(encoder, lambda encode, video: encode(video)))
    assert not data.has_fixed_features(variant(encoder, lambda encode, x: encode(x + 0.1 * torch.rand_like(x))))
    assert not data.has_fixed_features(variant(encoder, lambda encode, video: scale * encode(video)))


@pytest.mark.parametrize("edit", ["one weight", "a hook", "the pixels' mean", "the reading"])
def test_an_edit_outside_encode_gets_a_cache_of_its_own(tmp_path, encoder, monkeypatch, edit):
    model = small_dinosaur(encoder).eval()
    picture(tmp_path / "a.png")

    def file():
        features.attach(model, clips := [data.Clip({"video": tmp_path / "a.png"})], (32, 32), tmp_path)
        return clips[0].files["features"]

    plain = file()
    assert file() == plain
    if edit == "one weight":
        model.frozen.patchify.weight.data[0, 0, 0, 0] += 0.1
    elif edit == "a hook":
        model.frozen.patchify.register_forward_hook(lambda _, given, out: out.relu())
    elif edit == "the pixels' mean":
        model.frozen.mean += 0.01
    else:
        monkeypatch.setattr(data, "unpack", lambda name, x: x / 256)
    assert file() != plain
