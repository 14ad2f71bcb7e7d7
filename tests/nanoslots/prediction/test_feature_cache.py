import pytest
import torch

import data
import dinosaur
import train
from nanoslots import checkpoint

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
