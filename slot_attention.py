"""Slot Attention (Locatello et al., NeurIPS 2020, arXiv 2006.15055), where both papers start.

A few vectors, the slots, compete for the positions of an image. Each slot then paints a picture on
its own, and the blend of these pictures must reconstruct the image. A slot is too small to hold a whole
scene, so the slots split the work. On plain shapes they split it by object. On textures and real photos they
split it by colour and position, which is the problem that motok.py and dinosaur.py solve.

    image -> ResNet -> slot attention -> slots -> each paints RGB and alpha -> blend -> image

Shapes: B images of H x W pixels, N positions of the ResNet's output, K slots of dimension D.
A batch has a time axis T like any other; its frames are taken as separate images.

The sizes are those of the DINOSAUR paper, Appendix C.2 and Table 15. What differs from the paper:
  - In evaluation every image starts from the same random slots, so that scores are repeatable.
  - The position code has two coordinates, not four. The other two only run in the opposite directions.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Config:
    """The defaults are those of DINOSAUR's baseline. Each comment is also its flag's help."""

    slots: int = 11  # the largest number of objects in a scene, plus one for the background
    dim: int = 256  # the slot dimension
    iterations: int = 3  # rounds of competition among the slots
    channels: int = 64  # width of the decoder and of the ResNet's first stage; a multiple of 8
    stages: int = 4  # stages of the ResNet-34, 1 to 4; each stage after the first halves the grid
    doublings: int = 4  # how many times the decoder doubles the size of its grid to reach the image size
    height: int = 128  # images are resized and cropped to this many rows
    width: int = 128  # images are resized and cropped to this many columns
    frames: int = 9  # on video data, how many frames of each clip become images
    flip: bool = False  # mirror half of the training samples
    crop: bool = False  # crop photos at random, not centrally
    steps: int = 500_000  # updates of the weights; more is better
    batch_size: int = 64  # samples in one step, summed over all processes
    optimizer: Literal["adam", "muon"] = "adam"  # muon learns more in a short run
    lr: float = 2e-4  # peak learning rate; lower it if the loss jumps
    warmup: int = 2500  # steps over which the learning rate rises to its peak
    schedule: Literal["exponential", "linear", "cosine"] = "cosine"  # how the learning rate falls
    half_life: int = 100_000  # steps in which the exponential schedule halves the learning rate
    clip: float = 1.0  # largest gradient norm allowed

    def __post_init__(self) -> None:
        if self.channels % 8 or self.stages > 4:
            raise ValueError("--channels must be a multiple of 8, and --stages at most 4")
        if self.height % 2**self.doublings or self.width % 2**self.doublings:
            raise ValueError(f"--height and --width must be multiples of {2**self.doublings}")


def preset(name: str, data: str) -> Config:
    """`paper` is DINOSAUR's Table 15, and `gpu` is smaller and shorter. `quick` takes minutes on a CPU."""
    slots = 24 if data.startswith(("movi_d", "movi_e", "scenes")) else 11
    if name == "paper":
        return Config(slots=slots, flip=data in ("coco", "voc"), crop=data == "voc")
    if name == "gpu":
        return Config(
            slots=slots, dim=96, channels=32, stages=2, doublings=3, height=64, width=64, flip=True,
            steps=40_000, batch_size=32, optimizer="muon", lr=5e-4, warmup=1000, schedule="linear",
        )  # fmt: skip
    return Config(
        slots=7, dim=48, channels=16, stages=1, doublings=2, height=32, width=32, flip=True,
        steps=2800 if data == "shapes" else 2000,  # on shapes, objects begin to appear after a thousand steps
        batch_size=8, optimizer="muon", lr=1e-3, warmup=100, schedule="linear",
    )  # fmt: skip


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    """A convolution and a GroupNorm. Unlike BatchNorm, GroupNorm normalises each image separately."""
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.GroupNorm(32 if outputs % 32 == 0 else 4, outputs))


class Residual(nn.Module):
    """ResNet's basic block. A block that doubles the channels also halves the grid."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(conv(inputs, outputs, 3, stride), nn.ReLU(), conv(outputs, outputs, 3))
        self.skip = conv(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.skip(x) + self.body(x))


def resnet34(channels: int, stages: int, stride: int = 1, most_blocks: int = 6) -> nn.Sequential:
    """ResNet-34 has 3, 4, 6 and 3 blocks in its stages, and each stage doubles the width."""
    layers = nn.Sequential(conv(3, channels, 7, stride), nn.ReLU())
    inputs = channels
    for stage, blocks in enumerate((3, 4, 6, 3)[:stages]):
        width = channels * 2**stage
        for _ in range(min(blocks, most_blocks)):
            layers.append(Residual(inputs, width))
            inputs = width
    return layers


class Position(nn.Module):
    """Adds to each position a learned linear function of its (y, x). Convolutions alone cannot tell where they are."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.code = nn.Linear(2, dim)

    def forward(self, x: Tensor) -> Tensor:
        h, w = x.shape[2:]
        rows, columns = torch.linspace(-1, 1, h, device=x.device), torch.linspace(-1, 1, w, device=x.device)
        code = self.code(torch.cartesian_prod(rows, columns))  # (N, dim)
        return x + code.T.reshape(-1, h, w)


class SlotAttention(nn.Module):
    """K slots share out N features, in a few rounds. It is k-means, made soft and learned."""

    def __init__(self, dim: int, iterations: int, widening: int = 2) -> None:
        super().__init__()
        self.iterations = iterations
        self.mean, self.log_std = nn.Parameter(torch.zeros(dim)), nn.Parameter(torch.zeros(dim))
        self.query = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, dim, bias=False))
        self.key_value = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * dim, bias=False))
        self.gru = nn.GRUCell(dim, dim)
        hidden = widening * dim
        self.mlp = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, hidden), nn.ReLU(), nn.Linear(hidden, dim))

    def first_slots(self, images: int, slots: int) -> Tensor:
        """All slots are drawn from one Gaussian. No slot has a fixed role, so any slot can take any object."""
        if self.training:
            noise = torch.randn(images, slots, len(self.mean), device=self.mean.device)
        else:
            noise = torch.randn(slots, len(self.mean), generator=torch.Generator().manual_seed(0))
            noise = noise.to(self.mean.device).expand(images, -1, -1)
        return self.mean + self.log_std.exp() * noise

    def forward(self, slots: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Slots (B, K, D) and features (B, N, D) give new slots, and masks (B, K, N)."""
        keys, values = self.key_value(features).chunk(2, -1)  # (B, N, D) each
        for _ in range(self.iterations):
            logits = self.query(slots) @ keys.mT / keys.shape[-1] ** 0.5  # (B, K, N)

            # A Transformer would take this softmax over positions, and every slot could then look
            # at the same object. Over slots, each position has one unit of attention to give away,
            # so what one slot wins the others lose. This competition is what separates objects.
            masks = logits.float().softmax(dim=1)

            # A mean, not a sum: a slot that holds the sky is no louder than one that holds a cup.
            weights = F.normalize(masks + 1e-8, p=1, dim=2)  # each slot's weights now sum to 1
            read = weights @ values  # (B, K, D)

            # In k-means, a centre would jump to that mean. Here a GRU learns how far to move the slot.
            rows = self.gru(read.flatten(0, 1).to(slots.dtype), slots.flatten(0, 1))  # a row for each slot
            slots = rows.view_as(slots)
            slots = slots.float() + self.mlp(slots)
        return slots, masks


class Model(nn.Module):
    """The autoencoder. A batch holds "video" (B, T, 3, H, W) in 0..1."""

    temporal = False  # it trains on images, and is scored image by image

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = c = config
        self.needs = ["video"]

        width = c.channels * 2 ** (c.stages - 1)
        self.encoder = resnet34(c.channels, c.stages)  # the first layer has no stride, as masks need a fine grid
        self.encoder.append(Position(width))

        hidden = max(width, c.dim)
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, c.dim))
        self.slot_attention = SlotAttention(c.dim, c.iterations)

        self.decoder = nn.Sequential(Position(c.dim))
        inputs = c.dim
        for _ in range(c.doublings):
            self.decoder.append(nn.ConvTranspose2d(inputs, c.channels, 5, stride=2, padding=2, output_padding=1))
            self.decoder.append(nn.ReLU())
            inputs = c.channels
        self.decoder.append(nn.ConvTranspose2d(c.channels, 4, 5, padding=2))  # red, green, blue and alpha

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Any]:
        """Losses, slots (B, T, K, D) and masks (B, T, K, H, W)."""
        c = self.config
        B, T, _, H, W = batch["video"].shape
        images = batch["video"].flatten(0, 1) * 2 - 1  # (BT, 3, H, W), -1 to 1
        encoded = self.encoder(images)  # (BT, channels, h, w)
        features = self.project(encoded.flatten(2).mT)  # (BT, N, D)
        first = self.slot_attention.first_slots(B * T, c.slots)
        slots, _ = self.slot_attention(first, features)  # (BT, K, D)
        reconstruction, masks = self.paint(slots, H, W)  # (BT, 3, H, W), (BT, K, H, W)
        loss = F.mse_loss(reconstruction, images)
        return {
            "loss": loss,
            "losses": {"pixels": loss},
            "slots": slots.unflatten(0, (B, T)),
            "masks": masks.unflatten(0, (B, T)),
            "reconstruction": reconstruction.unflatten(0, (B, T)),
        }

    def paint(self, slots: Tensor, H: int, W: int) -> tuple[Tensor, Tensor]:
        """Slots (B, K, D) give an image (B, 3, H, W) in -1..1, and each slot's share of it (B, K, H, W)."""
        # The spatial broadcast decoder: copy a slot to every cell of a grid, tell each cell where
        # it is, and convolve. Slots do not see each other, so each must describe something whole.
        B, K, D = slots.shape
        shrink = 2**self.config.doublings
        grid = slots.reshape(B * K, D, 1, 1).expand(-1, -1, H // shrink, W // shrink)
        painted = self.decoder(grid).reshape(B, K, 4, H, W)
        rgb, alpha = painted.split([3, 1], dim=2)

        # image = sum_k rgb_k softmax_k(alpha_k): the slots compete again, now for the right to paint.
        masks = alpha.float().softmax(dim=1)  # (B, K, 1, H, W)
        return (rgb * masks).sum(dim=1), masks[:, :, 0]

    def draw(self, slots: Tensor, masks: Tensor) -> Tensor:
        """Decode any number of slots to an image in 0..1. The masks (B, K, H, W) are used only for the image size."""
        image, _ = self.paint(slots, masks.shape[2], masks.shape[3])
        return (image / 2 + 0.5).clamp(0, 1)


if __name__ == "__main__":
    out = Model(preset("quick", "toy"))({"video": torch.rand(2, 1, 3, 32, 32)})
    out["loss"].backward()
    print("slots", tuple(out["slots"].shape), "masks", tuple(out["masks"].shape), "loss", out["loss"].item())
