"""What a picture's colours say: that near pixels of like colour are one surface, and so belong together."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor


def shifted(x: Tensor, offsets: Iterable[int]) -> list[Tensor]:
    """Views of x (channels, H, W), moved by each pair (dy, dx) of these offsets."""
    (H, W), offsets = x.shape[1:], list(offsets)
    pad = max(offsets)
    padded = F.pad(x, [pad] * 4, mode="replicate")
    return [padded[:, pad + dy : pad + dy + H, pad + dx : pad + dx + W] for dy in offsets for dx in offsets]


def spread(values: Tensor, picture: Tensor, reaches: Iterable[int], sharpness: float) -> Tensor:
    """Each pixel takes the mean of the values (C, H, W) of its neighbours at each reach in turn, weighted by how
    alike their colours in the picture (3, H, W) are. So a value spreads through a surface, and stops at its edge."""
    for reach in reaches:
        offsets = -reach, 0, reach
        total, weights = torch.zeros_like(values), torch.zeros_like(values[0])
        for colour, neighbour in zip(shifted(picture, offsets), shifted(values, offsets), strict=True):
            likeness = (colour - picture).abs_().sum(0).mul_(-sharpness).exp_()  # (H, W)
            total.addcmul_(neighbour, likeness)
            weights += likeness
        values = total / weights
    return values


def refine(masks: Tensor, picture: Tensor) -> Tensor:
    """Enlarge soft masks (K, h, w) to a picture (3, H, W) in 0..1, with their outlines moved onto its edges."""
    size = picture.shape[1:]
    cell = size[0] / masks.shape[1]  # in pixels: how far from the truth a coarse outline may be
    reaches = [max(1, round(cell * share)) for share in (1, 0.5, 1, 0.5, 0.25, 0.125)]  # far at first, then near
    refined = picture.new_zeros(len(masks), *size)
    used = masks.flatten(1).any(1)  # an empty slot would cost as much as any other
    enlarged = F.interpolate(masks[None, used].float(), size, mode="bilinear")[0]
    refined[used] = spread(enlarged, picture, reaches, sharpness=12)
    return refined
