"""DINOSAUR with a ResNet as the encoder, in place of the ViT (Seitzer et al., ICLR 2023, Section 4.4).

The idea: DINOSAUR uses its vision transformer (ViT) twice. The ViT's features are the input of slot attention,
and they are also the target that the slots must reconstruct. Does the model find objects because of the input,
or because of the target? The paper answers this with two experiments.

    photo -> frozen ResNet-50 -> features -> slots -> decoder -> the same features        Table 6

    photo -> a new ResNet-34 -> slots -> decoder -> y
      +----> frozen ViT -> features -- Eq. 1 -------+                                     --scratch

In the first experiment, both the input and the target come from a ResNet-50 that was trained with labels.
The slots then split photos mostly by position. In the second, the input comes from a ResNet-34 that starts with
random weights, and only the target comes from the ViT. After 300,000 steps, this model is as good as DINOSAUR
with the same decoder. So the target is what matters.

    python train.py --model dinosaur_resnet --data coco
    python train.py --model dinosaur_resnet --data coco --scratch

Shapes: B photos of H x W pixels, K slots of dimension D, a target of h x w = N features of dimension E.

Both experiments use the MLP decoder. This file differs from the paper as dinosaur.py does, and also in these ways:
  - The paper ran both experiments only on COCO. On other data, the `paper` preset changes only the number of slots.
  - The position encoding has two coordinates, not four. The paper's other two are the negatives of these.
  - The `quick` and `gpu` presets use the Muon optimiser, and take the masks from slot attention. Their ResNet-34 is
    narrower and has fewer layers. They also use the options that Config marks as not in the paper. Without the
    additions below, a short --scratch run gives loose masks, which include shadows and nearby background.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dinosaur
from additions.dinosaur_plus import projection
from additions.motok_plus import colours_and_places
from baselines.savi import centred
from dinosaur import BroadcastMLP, SlotAttention, ViT, read_weights, some_patches
from motok import coordinates
from slot_attention import resnet34

# ---- Settings ----------------------------------------------------------------------------------

RESNET50 = "timm/resnet50.a1_in1k"


@dataclass
class Config(dinosaur.Config):
    """DINOSAUR's settings, and these. The defaults are the paper's for COCO (Appendix C.1)."""

    encoder: str = RESNET50  # the frozen network: a timm ResNet-50 or, with --scratch, a ViT such as dino_vitb16
    scratch: bool = False  # the slots read a ResNet-34 trained from scratch; --encoder only gives the target
    channels: int = 64  # with --scratch: width of the ResNet's first stage; a multiple of 8
    blocks: int = 6  # with --scratch: the most blocks in a stage; ResNet-34 has 3, 4, 6 and 3
    stride: Literal[1, 2, 4] = 1  # with --scratch: stride of the first convolution; higher is faster but coarser
    decoder: Literal["mlp"] = "mlp"  # the paper uses only the MLP decoder in these experiments
    # Options that the paper lacks:
    input_mlp: bool = True  # pass features through an MLP before the slots; if off, one cheaper linear layer
    waves: bool = False  # with --scratch: slots read centred features, and a fixed code of colour and place
    spotlight: bool = False  # with --scratch: a slot reconstructs mostly near where it attended; see `spotlights`
    stages: Literal[1, 2, 3, 4] = 4  # with --scratch: ResNet stages; each after the first halves the grid
    teacher: str = "dino_vitb16"  # with --scratch: the ViT that gives the target, unless you set --encoder

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.channels % 8:
            raise ValueError("--channels must be a multiple of 8")
        if self.scratch and self.encoder == RESNET50:
            self.encoder = self.teacher


def preset(name: str, data: str) -> Config:
    """`paper` is Appendix C.1. `quick` and `gpu` follow DINOSAUR's."""
    if name == "paper":
        return Config(slots=dinosaur.preset("quick", data).slots)
    c = Config(**asdict(dinosaur.preset(name, data)))
    c = replace(c, encoder=RESNET50, teacher=c.encoder, input_mlp=False, waves=True, spotlight=True)
    if name == "gpu":
        return replace(c, channels=32, blocks=2, stride=2)
    return replace(c, channels=16, blocks=1, stages=3, stride=4, steps=1000 if data == "shapes" else 2000)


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
        return torch.sin(colours_and_places(photos, cell) @ self.rates + self.phases)


def spotlights(attention: Tensor, grid: Tensor, places: Tensor) -> Tensor:
    """Fit a round Gaussian to each slot's attention (B, K, N) on a grid (N, 2): its log at `places` (n, 2), (B, K, n).

    Added to the decoder's alpha, this lets a slot draw one spot far more easily than several.
    """
    weights = F.normalize(attention + 1e-8, p=1, dim=2)
    centres = (weights @ grid).float()[:, :, None]  # (B, K, 1, 2)
    spread = (weights * (grid - centres).square().sum(3)).sum(2, keepdim=True)
    variance = spread / 2 + 0.003  # (B, K, 1), along each axis
    return -(places - centres).square().sum(3) / (2 * variance) - variance.log()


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
        self.project = projection(width, c.dim, norm=True, mlp=c.input_mlp)
        self.waves = Waves(c.dim) if c.scratch and c.waves else None
        self.slot_attention = SlotAttention(c.dim)
        if c.head_start:
            self.slot_attention.start_as_k_means()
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
        first = self.slot_attention.warmed(first, x, c.warm_iterations)
        slots, attention = self.slot_attention(first, x, c.iterations)

        patches = some_patches(target, c.sample if self.training else 0)
        if c.scratch and c.spotlight:
            positions = self.decoder.positions(h, w)[patches]
            bias = spotlights(attention, grid, coordinates(h, w, grid.device)[patches])
            y, alphas = self.decoder.paint(slots[:, :, None], positions, bias)
        else:
            y, alphas = self.decoder(slots, target, patches)

        # Eq. 1: L_rec = |y - target|^2
        loss = F.mse_loss(y.float(), target.flatten(1, 2)[:, patches])

        if c.masks == "decoder" and isinstance(patches, slice):  # a sample has no whole masks
            masks = alphas.reshape(B, T, -1, h, w)
        else:
            masks = attention.reshape(B, T, -1, rows, columns)
        return {"loss": loss, "losses": {"features": loss}, "slots": slots.unflatten(0, (B, T)), "masks": masks}
