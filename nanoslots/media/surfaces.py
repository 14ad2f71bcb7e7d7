"""What a picture's colours say: that near pixels of like colour are one surface, and so belong and move together."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanoslots.media import imaging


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


def flow_between(now: Tensor, then: Tensor) -> Tensor:
    """Try every shift of up to 4 pixels, and give each surface the one that fits it best (Yoon and Kweon 2006)."""
    offsets = range(-4, 5)
    shifts = torch.cartesian_prod(torch.tensor(offsets), torch.tensor(offsets)).float()  # (81, 2)
    errors = torch.stack([(moved - now).abs().sum(0) for moved in shifted(then, offsets)])  # (81, H, W)
    errors = spread(errors.clamp(max=0.4), now, (1, 2, 4, 8, 4, 2, 1), sharpness=6)  # a hidden pixel fits no shift
    errors += 0.0012 * shifts.norm(dim=1)[:, None, None]  # in doubt, the shorter
    flow = torch.einsum("shw,sc->hwc", (-errors / 0.003).softmax(0), shifts)

    # On a plain ground any shift fits, and it would seem to flee before what moves over it.
    is_ground = (now - now.flatten(1).median(1).values[:, None, None]).abs().sum(0) < 0.15
    if is_ground.float().mean() > 0.4:
        flow[is_ground] = 0
    return flow


def flows(frames: np.ndarray) -> Iterator[np.ndarray]:
    """The flow of each small, rendered frame (T, H, W, 3), at a short side of 64 at most. DIS smears such frames."""
    scale = min(1, 64 / min(frames.shape[1:3]))
    size = round(scale * frames.shape[1]), round(scale * frames.shape[2])
    small = [torch.from_numpy(imaging.resized(frame, size)).permute(2, 0, 1) / 255 for frame in frames]
    for now, then in zip(small, small[1:], strict=False):
        yield flow_between(now, then).numpy()
    yield -flow_between(small[-1], small[max(len(small) - 2, 0)]).numpy()  # the last goes on as it came
