"""DINOSAUR without a vision transformer in front of the slots (Seitzer et al., ICLR 2023, Section 4.4).

The idea: DINOSAUR takes two things from its ViT, what the slots read and what they must reconstruct.
Which of them finds the objects? Two experiments of the paper take them apart.

    photo -> frozen ResNet-50 -> features -> slots -> decoder -> the same features        Table 6

    photo -> a new ResNet-34 -> slots -> decoder -> y
      +----> frozen ViT -> features -- Eq. 1 -------+                                     --scratch

In the first, both come from a network that was taught with labels. Its slots split photos mostly by
place. In the second, the slots read a network that starts out knowing nothing, and only the target
is the ViT's. After 300,000 steps that matches DINOSAUR with the same decoder: the target is what counts.

    python train.py --model dinosaur_resnet --data coco
    python train.py --model dinosaur_resnet --data coco --scratch

Shapes: B photos of H x W pixels, K slots of dimension D, a target of h x w = N features of dimension E.

Both use the MLP decoder. They depart from the paper as dinosaur.py does, and in these:
  - The paper ran them on COCO alone. On other data, `paper` changes only the number of slots.
  - The position code has two coordinates, not four: the other two are their negatives.
  - `quick` and `gpu` use Muon and slot attention's masks, and the options that Config marks as
    not in the paper. Their ResNet-34 is narrower and shallower. Without the additions below, a short
    run of it gives loose masks, which take in the shadows and the ground nearby.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baselines.savi import centred, start_as_k_means
from dinosaur import BroadcastMLP, SlotAttention, ViT, read_weights, some_patches
from motok import coordinates
from slot_attention import resnet34

# ---- Settings ----------------------------------------------------------------------------------

RESNET50 = "timm/resnet50.a1_in1k"


@dataclass
class Config:
    """The defaults are the paper's for COCO (Appendix C.1). Each comment is also its flag's help."""

    encoder: str = RESNET50  # the frozen network: a timm ResNet-50 or, with --scratch, a ViT such as dino_vitb16
    scratch: bool = False  # the slots read a ResNet-34 that learns with them; --encoder is only their target
    channels: int = 64  # with --scratch: width of its first stage; a multiple of 8
    blocks: int = 6  # with --scratch: the most blocks in a stage; ResNet-34 has 3, 4, 6 and 3
    stride: Literal[1, 2, 4] = 1  # with --scratch: of its first convolution; higher is faster and coarser
    slots: int = 7  # too few merge objects, too many split them into parts
    dim: int = 256  # the slot dimension
    iterations: int = 3  # rounds of competition among the slots
    layers: int = 4  # linear layers of the decoder
    hidden: int = 2048  # width of the decoder
    masks: Literal["decoder", "attention"] = "decoder"  # whose masks are scored and drawn
    height: int = 224  # photos are resized and cropped to this many rows
    width: int = 224  # and this many columns
    frames: int = 9  # on video data, how many frames of each clip become photos
    flip: bool = True  # mirror half of the training samples; doubles the feature cache
    steps: int = 500_000  # updates of the weights; more is better
    batch_size: int = 64  # samples in a step, over all processes
    optimizer: Literal["adam", "muon"] = "adam"  # muon gets further in a short run
    lr: float = 4e-4  # peak learning rate; lower it if the loss jumps
    warmup: int = 10_000  # steps over which the rate rises to its peak
    schedule: Literal["exponential", "linear", "cosine"] = "exponential"  # how the rate then falls
    half_life: int = 100_000  # steps in which the exponential schedule halves the rate
    clip: float = 1.0  # largest gradient norm allowed
    # Options that the paper lacks:
    final_norm: bool = False  # take a ViT's features after its last LayerNorm, not before
    input_mlp: bool = True  # off, one linear layer stands before the slots, at a fraction of the cost
    sample: int = 0  # train on this many random patches of the target in a step; 0 is all
    head_start: bool = False  # slot attention starts out as k-means
    waves: bool = False  # with --scratch: slots read centred features, and a fixed code of colour and place
    spotlight: bool = False  # with --scratch: a slot draws mostly around where it attended; see `spotlights`
    stages: Literal[1, 2, 3, 4] = 4  # with --scratch: it keeps so many of them; each after the first halves the grid
    teacher: str = "dino_vitb16"  # with --scratch: the ViT that stands in if --encoder names none

    def __post_init__(self) -> None:
        if self.layers < 2 or self.channels % 8:
            raise ValueError("--layers must be 2 or more, and --channels a multiple of 8")
        if self.scratch and self.encoder == RESNET50:
            self.encoder = self.teacher


def preset(name: str, data: str) -> Config:
    """`paper` is Appendix C.1. `quick` and `gpu` follow DINOSAUR's, without what acts after training."""
    rendered = data.startswith(("movi", "toy", "shapes", "npy"))
    slots = 24 if data in ("movi_d", "movi_e", "scenes", "scenes_wild") else 11 if rendered else 7
    if name == "paper":
        return Config(slots=slots)
    quick = Config(
        slots=slots, channels=16, blocks=1, stages=3, stride=4, dim=128, layers=3, hidden=256, masks="attention",
        frames=32 if data in ("folder", "davis", "kitti", "tri_pd") else 1, flip=False,
        final_norm=True, input_mlp=False, sample=32, head_start=True,
        teacher="dinov2_small", waves=True, spotlight=True,
        steps=1000 if data == "shapes" else 2000, batch_size=16,
        optimizer="muon", lr=1e-3, warmup=100, schedule="linear",
    )  # fmt: skip
    if name == "gpu":
        return replace(
            quick, channels=32, blocks=2, stages=4, stride=2, dim=256, hidden=1024, sample=64, flip=True,
            frames=6 if data.startswith("movi") else quick.frames, steps=40_000, batch_size=64, lr=4e-4, warmup=1000,
        )  # fmt: skip
    return quick


# ---- A pretrained ResNet-50 (He et al. 2016) ---------------------------------------------------


class Bottleneck(nn.Module):
    """Narrow the channels, convolve, widen them again, and add. The layers have timm's names."""

    def __init__(self, inputs: int, narrow: int, stride: int) -> None:
        super().__init__()
        wide = 4 * narrow
        self.conv1, self.bn1 = nn.Conv2d(inputs, narrow, 1, bias=False), nn.BatchNorm2d(narrow)
        self.conv2, self.bn2 = nn.Conv2d(narrow, narrow, 3, stride, 1, bias=False), nn.BatchNorm2d(narrow)
        self.conv3, self.bn3 = nn.Conv2d(narrow, wide, 1, bias=False), nn.BatchNorm2d(wide)
        self.downsample = nn.Sequential()  # the shortcut, which must change shape where a stage begins
        if inputs != wide:
            self.downsample.extend([nn.Conv2d(inputs, wide, 1, stride, bias=False), nn.BatchNorm2d(wide)])

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        y = self.bn3(self.conv3(y))
        return F.relu(y + self.downsample(x))


def stage(inputs: int, narrow: int, blocks: int, stride: int) -> nn.Sequential:
    rest = (Bottleneck(4 * narrow, narrow, 1) for _ in range(blocks - 1))
    return nn.Sequential(Bottleneck(inputs, narrow, stride), *rest)


class ResNet50(nn.Module):
    """Its first three stages. The fourth would leave a grid of 7 x 7, too coarse for masks."""

    patch, dim = 16, 1024  # one feature for 16 x 16 pixels, as from a ViT-B/16

    def __init__(self, name: str) -> None:
        super().__init__()
        self.file, weights = read_weights(name)
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), persistent=False)
        self.std = nn.Buffer(torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1), persistent=False)
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1 = stage(64, 64, blocks=3, stride=1)
        self.layer2 = stage(256, 128, blocks=4, stride=2)
        self.layer3 = stage(512, 256, blocks=6, stride=2)

        # Every tensor must be found, and none left over: a deeper ResNet has all of these, and more.
        found = {key: x for key, x in weights.items() if not key.startswith(("layer4.", "fc."))}
        try:
            self.load_state_dict(found)
        except RuntimeError:
            raise ValueError(f"--encoder {name} is not a ResNet-50 in timm's layout; a ViT needs --scratch") from None
        self.requires_grad_(False).eval()

    def forward(self, photos: Tensor) -> Tensor:
        """Photos (B, 3, H, W) in 0..1 give features (B, h, w, 1024)."""
        x = self.bn1(self.conv1((photos - self.mean) / self.std)).relu_()
        x = F.max_pool2d(x, 3, stride=2, padding=1)
        return self.layer3(self.layer2(self.layer1(x))).movedim(1, -1)


# ---- Additions, which make minutes of training enough. `paper` has none ------------------------


class Waves(nn.Module):
    """A fixed code of each position's colour and place. A new encoder first learns to tell things from the ground,
    and meanwhile makes all things look alike. This code cannot be unlearned, so it keeps them apart."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.rates, self.phases = nn.Buffer(torch.randn(5, dim)), nn.Buffer(torch.rand(dim) * 6.28)

    def forward(self, photos: Tensor, cell: int) -> Tensor:
        """Photos (B, 3, H, W) in -1..1 give (B, N, D), for squares of `cell` pixels."""
        colours = F.avg_pool2d(photos, cell, ceil_mode=True)  # (B, 3, h, w)
        places = coordinates(colours.shape[2], colours.shape[3], photos.device).expand(len(photos), -1, -1)
        cells = torch.cat([colours.flatten(2).mT, places], dim=2)  # (B, N, 5)
        return torch.sin(cells @ self.rates + self.phases)


def spotlights(attention: Tensor, grid: Tensor, places: Tensor) -> Tensor:
    """Fit a round Gaussian to each slot's attention (B, K, N) on a grid (N, 2): its log at `places` (n, 2), (B, K, n).

    Added to the decoder's alpha, this lets a slot draw one spot far more easily than several.
    """
    weights = F.normalize(attention + 1e-8, p=1, dim=2)
    centres = (weights @ grid).float()[:, :, None]  # (B, K, 1, 2)
    spread = (weights * (grid - centres).square().sum(3)).sum(2, keepdim=True)
    variance = spread / 2 + 0.003  # (B, K, 1), along each axis
    return -(places - centres).square().sum(3) / (2 * variance) - variance.log()


def draw_near(decoder: BroadcastMLP, slots: Tensor, positions: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """DINOSAUR's MLP decoder, with a bias (B, K, N) added to its alpha."""
    x = decoder.first(slots)[:, :, None] + F.linear(positions, decoder.first.weight)  # (B, K, N, hidden)
    x = x.relu()
    for layer in decoder.middle:
        x = layer(x).relu()
    masks = (decoder.alpha(x)[..., 0].float() + bias).softmax(dim=1)
    return decoder.feature((x * masks[..., None]).sum(dim=1)), masks


# ---- The model ---------------------------------------------------------------------------------


class Model(nn.Module):
    """A batch holds "video" (B, T, 3, H, W) in 0..1, its "features" from `encode`, or under --scratch both."""

    temporal = False  # it trains on photos, and is scored photo by photo

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = c = config
        self.needs = ["video", "features"] if c.scratch else ["video"]
        self.frozen = ViT(c.encoder) if c.scratch else ResNet50(c.encoder)
        features, patch = self.frozen.dim, self.frozen.patch
        if c.height % patch or c.width % patch:
            raise ValueError(f"--height and --width must be multiples of the encoder's patch, {patch}")

        self.resnet = resnet34(c.channels, c.stages, c.stride, c.blocks) if c.scratch else None
        for layer in self.modules():
            if isinstance(layer, nn.GroupNorm) and layer.num_channels % 64:
                layer.num_groups = 4  # the paper's 32 are too many for a narrow layer
        width = c.channels * 2 ** (c.stages - 1) if c.scratch else features  # of what the slots read
        self.position = nn.Linear(2, width)
        self.project = nn.Sequential(nn.LayerNorm(width))
        if c.input_mlp:
            self.project.extend([nn.Linear(width, width), nn.ReLU()])
        self.project.append(nn.Linear(width, c.dim))
        self.waves = Waves(c.dim) if c.scratch and c.waves else None
        self.slot_attention = SlotAttention(c.dim)
        if c.head_start:
            start_as_k_means(self.slot_attention)
        self.decoder = BroadcastMLP(c.dim, features, c.hidden, c.layers, c.height // patch, c.width // patch)

    def frozen_encoder(self) -> ViT | ResNet50:
        """With this and `encode`, training caches the features and keeps the frozen network out of checkpoints."""
        return self.frozen

    def train(self, mode: bool = True) -> "Model":
        super().train(mode)
        self.frozen.eval()  # or BatchNorm would use, and learn, the statistics of our batches
        return self

    @torch.no_grad()
    def encode(self, video: Tensor) -> Tensor:
        """The target, (B, T, h, w, E)."""
        features = self.frozen(video.flatten(0, 1))
        if isinstance(self.frozen, ViT) and self.config.final_norm:
            features = self.frozen.norm(features)
        return features.unflatten(0, video.shape[:2])

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Any]:
        """Losses, slots (B, T, K, D) and masks (B, T, K, rows, columns)."""
        c = self.config
        features = batch["features"] if "features" in batch else self.encode(batch["video"])
        B, T, h, w, _ = features.shape
        target = features.flatten(0, 1).float()  # (BT, h, w, E)

        seen = target
        if self.resnet is not None:  # the slots never see the target, and the two grids need not agree
            photos = batch["video"].flatten(0, 1) * 2 - 1
            seen = self.resnet(photos).movedim(1, -1)
        _, rows, columns, _ = seen.shape
        grid = coordinates(rows, columns, seen.device)

        # A ViT's features know their place. A convolution's do not, so x = MLP(features + Linear(row, column)).
        if self.waves is None:
            x = self.project(seen.flatten(1, 2) + self.position(grid))  # (BT, rows * columns, D)
        else:
            x = self.project(centred(seen.flatten(1, 2)) + self.position(grid))
            x = centred(x) + centred(self.waves(photos, cell=c.stride * 2 ** (c.stages - 1)))
        first = self.slot_attention.first_slots(B * T, c.slots)
        slots, attention = self.slot_attention(first, x, c.iterations)

        patches = some_patches(target, c.sample if self.training else 0)
        if c.scratch and c.spotlight:
            positions = self.decoder.positions(h, w)[patches]
            bias = spotlights(attention, grid, coordinates(h, w, grid.device)[patches])
            y, alphas = draw_near(self.decoder, slots, positions, bias)
        else:
            y, alphas = self.decoder(slots, target, patches)

        # Eq. 1: L_rec = |y - target|^2
        loss = F.mse_loss(y.float(), target.flatten(1, 2)[:, patches])

        if c.masks == "decoder" and isinstance(patches, slice):  # a sample has no whole masks
            masks = alphas.reshape(B, T, -1, h, w)
        else:
            masks = attention.reshape(B, T, -1, rows, columns)
        return {"loss": loss, "losses": {"features": loss}, "slots": slots.unflatten(0, (B, T)), "masks": masks}
