"""LOST (Simeoni et al., BMVC 2021, arXiv 2109.14279): find one object in a photo, with no training and no slots.

An object is usually smaller than the background. So the patch that is similar to the fewest other patches
probably lies on an object. LOST starts from this patch, called the seed, and grows a region of similar patches.
It compares patches by their keys in the last attention layer of a pretrained ViT.

LOST is a baseline in Table 3 of the DINOSAUR paper. It shows how much the ViT's features can do without slots:

    python evaluate.py checkpoints/dinosaur.pt --data coco --task localization --rivals

Shapes: h x w = N patches, with keys of dimension E.
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from dinosaur import ViT


@torch.no_grad()
def keys(vit: ViT, photo: Tensor) -> Tensor:
    """A photo (3, H, W) in 0..1, at its own size, gives the keys (h, w, E) of the last block's attention."""
    _, H, W = photo.shape
    padded = F.pad(photo - vit.mean, (0, -W % vit.patch, 0, -H % vit.patch)) + vit.mean  # grey, to whole patches
    x = vit.embed(padded[None])
    for block in vit.blocks[:-1]:
        x = block(x)
    last = vit.blocks[-1]
    _, k, _ = last.qkv(last.norm1(x[0, 1:])).chunk(3, dim=-1)  # type: ignore[operator]
    return k.unflatten(0, (padded.shape[1] // vit.patch, -1)).cpu()


def piece_with(seed: int, region: Tensor) -> np.ndarray:
    """Of a region (h, w), the connected piece that holds patch number `seed`."""
    pieces, _ = ndimage.label(region.numpy())
    return pieces == pieces.flat[seed]


def find(features: Tensor, candidates: int = 100) -> np.ndarray:
    """Keys (h, w, E) give the object's mask (h, w)."""
    f = features.flatten(0, 1)
    similarity = f @ f.T  # (N, N)

    # Two patches are joined if f_p . f_q > 0. The seed is the patch of the lowest degree.
    degrees = (similarity > 0).sum(dim=1)
    loneliest = degrees.argsort(stable=True)[:candidates]
    seed = int(loneliest[0])

    # One patch knows only one part of its object. So those of low degree that are joined to it get a vote too.
    voters = loneliest[similarity[seed, loneliest] > 0]
    region = similarity[voters].sum(dim=0) > 0  # (N,)
    return piece_with(seed, region.view(features.shape[:2]))
