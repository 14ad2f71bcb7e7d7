"""Small models, random weights, and batches for them."""

from dataclasses import replace

import torch
from torch.testing import assert_close

import dinosaur
import motok
from additions import common_fate, dinosaur_plus, motok_plus


def as_eq_2(decoder, slots, positions):
    """DINOSAUR's MLP decoder, written as its paper has it."""
    x = slots[:, :, None] + positions
    for layer in [decoder.first, *decoder.middle]:
        x = layer(x).relu()
    masks = decoder.alpha(x).softmax(dim=1)
    return (decoder.feature(x) * masks).sum(dim=1), masks[..., 0]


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


def quick_rival(module, **changes):
    return module.Model(replace(module.preset("quick", "toy"), height=32, width=32, **changes))


def random_clip(frames=2, height=32, width=32):
    shapes = {"video": 3, "flow": 2, "depth": 1}
    batch = {name: torch.rand(1, frames, channels, height, width) for name, channels in shapes.items()}
    return batch | {"motion": torch.randint(3, (1, frames, height, width))}


def small_dinosaur(encoder, file=dinosaur, **changes):
    return file.Model(replace(file.preset("quick", "coco"), encoder=encoder, height=64, width=64, **changes))


def small_dinosaur_plus(encoder, **changes):
    return small_dinosaur(encoder, dinosaur_plus, **changes)


SMALL_MOTOK = replace(motok.preset("quick", "toy"), height=16, width=24, slots=4, head_start=False)
SMALL_MOTOK_PLUS = replace(motok_plus.preset("quick", "toy"), height=16, width=24, slots=4, head_start=False)


def motok_batch(B=2, T=3, H=16, W=24):
    floats = {name: torch.rand(B, T, n, H, W) for name, n in motok.CHANNELS.items()}
    return floats | {"motion": torch.randint(3, (B, T, H, W))}


def plain_motok(**settings):
    torch.manual_seed(0)
    return motok.MoTok(slots=4, channels=8, blocks=1, memory=8, dim=16, token_dim=8, height=16, width=24, **settings)


def small_common_fate(encoder, **changes):
    return common_fate.Model(
        replace(common_fate.preset("quick", "toy"), encoder=encoder, height=64, width=64, **changes)
    )


@torch.no_grad()
def assert_frame_by_frame_equals_the_whole_clip(model):
    """A small MoTok gives the same masks in both ways, and they sum to 1 over the slots."""
    video = motok_batch(T=5)["video"]
    whole, state = model({"video": video})["masks"], None
    for t in range(5):
        out = model({"video": video[:, t : t + 1]}, state)
        state = out["state"]
        assert_close(out["masks"][:, 0], whole[:, t])
    assert_close(whole.sum(2), torch.ones(2, 5, 4, 6))
