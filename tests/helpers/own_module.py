"""A student's own module, and tensors to train it on."""

import numpy as np
import torch
from torch import nn

BRIEF = dict(steps=2, batch_size=2, device="cpu", eval_every=999)


def squares(count, frames=3, seed=0):
    """Clips (N, T, 3, 24, 32) in which a red and a green square slide over grey, and their ids."""
    rng, masks = np.random.default_rng(seed), torch.zeros(count, frames, 24, 32, dtype=torch.long)
    for clip in masks:
        for i, top in (1, rng.integers(4)), (2, 12 + rng.integers(4)):
            left = rng.integers(16)
            for t, ids in enumerate(clip):
                ids[top : top + 8, left + 2 * t : left + 2 * t + 8] = i
    colours = torch.tensor([[51, 51, 51], [255, 0, 0], [0, 255, 0]]) / 255
    return colours[masks].movedim(4, 2), masks


CLIPS, MASKS = squares(8)
VAL = squares(4, seed=1)


class Palette(nn.Module):
    """Each slot is a colour, and takes the pixels that are like it."""

    def __init__(self, change=lambda out: out):
        super().__init__()
        self.colours = nn.Parameter(torch.tensor([[0.1, 0.1, 0.1], [0.5, 0.4, 0.2], [0.4, 0.6, 0.3]]))
        self.unused, self.change, self.seen = nn.Conv2d(3, 3, 3), change, []

    def forward(self, batch):
        self.seen.append({name: x.clone() for name, x in batch.items()})
        self.unused.weight.view(-1), batch["video"].view(-1)  # these fail in another memory layout
        gaps = (batch["video"][:, :, None] - self.colours[:, :, None, None]).square().sum(3)  # (B, T, K, H, W)
        masks = (-20 * gaps).softmax(2)
        means = torch.einsum("btkhw,btchw->btkc", masks / masks.sum((3, 4), keepdim=True), batch["video"])
        return self.change({"loss": (masks * gaps).sum(2).mean(), "masks": masks, "slots": means})

    def draw(self, slots, masks):
        return torch.einsum("bkc,bkhw->bchw", slots, masks)
