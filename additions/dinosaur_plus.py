"""--model dinosaur_plus: our variant of DINOSAUR.

It has a cheaper input layer, and it turns on the steps that improve the masks after training.

Each addition has a flag, and overrides one small step of dinosaur.Dinosaur. Shapes and letters are as in dinosaur.py.
"""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dinosaur
from dinosaur import Dinosaur, PatchTransformer
from motok import coordinates


@dataclass
class Config(dinosaur.Config):
    """The settings of dinosaur.py, plus our additions. The defaults turn all additions off."""

    input_mlp: bool = True  # use an MLP before slot attention; if off, one linear layer, at a quarter of the cost
    input_norm: bool = False  # keep the LayerNorm before that, even if --final_norm has normalised the features
    top_k: int = 0  # MLP decoder: reconstruct each patch from only the k slots that attend to it most; 0 is all
    zoom: float = 1.0  # outside training, enlarge photos by this factor, for finer masks
    extra_iterations: int = 0  # outside training, let the slots compete for this many more rounds
    smooth: int = 0  # outside training, spread masks over similar patches this many times
    refine: int = 0  # outside training, fit masks to the photo's edges, at a short side of N pixels; 0 is off
    target_scale: float = 1.0  # Transformer decoder: in training, scale the target's sides by this factor (Table 12)
    narrow: int = 0  # Transformer decoder: its width; 0 uses the width of the features, as in the paper
    hide: float = 0.0  # Transformer decoder: the share of the earlier patches that is hidden from it in training
    supervised_block: int = 0  # take a supervised ViT's features from this block; 0 is the last; see `encode`
    vit_block: int = 0  # take any other ViT's features from this block; 0 is the last

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.target_scale <= 1 or self.hide > 1:
            raise ValueError("--target_scale must be above 0 and at most 1, and --hide must be at most 1")


def preset(name: str, data: str) -> Config:
    """The sizes of dinosaur.preset, with the additions that suit the data."""
    c = Config(**asdict(dinosaur.preset(name, data)))
    if name == "paper":
        return c
    c = replace(c, input_mlp=False, supervised_block=9, extra_iterations=4)
    if data.startswith(("movi", "toy", "shapes", "scenes", "npy")):
        # Smoothing would merge the small objects of these data sets. Enlarging their small frames adds no detail.
        return c
    c = replace(c, head_start=False, warm_iterations=0, iterations=3)  # the recipe of checkpoints/dinosaur_plus.pt
    return replace(c, zoom=1.5, smooth=12, refine=160)


def projection(features: int, dim: int, norm: bool, mlp: bool) -> nn.Sequential:
    """The paper's layers before slot attention. `norm` keeps the first LayerNorm, and `mlp` keeps the hidden layer."""
    layers = nn.Sequential()
    if norm:
        layers.append(nn.LayerNorm(features))
    if mlp:
        layers.extend([nn.Linear(features, features), nn.ReLU()])
    return layers.append(nn.Linear(features, dim))


class Hide(nn.Module):
    """In training, hide a random share of the earlier patches from the Transformer decoder.

    A patch is very similar to the patch before it. So the decoder first learns to copy neighbouring patches, and
    only much later learns to use the slots. If most neighbours are hidden, it needs the slots from the start.
    """

    def __init__(self, dim: int, share: float) -> None:
        super().__init__()
        self.share = share
        self.waves = nn.Parameter(torch.randn(2, dim) * 2)
        self.phases = nn.Parameter(torch.rand(dim) * 6.28)

    def forward(self, x: Tensor, grid: tuple[int, ...]) -> Tensor:
        if self.training:
            x = x * (torch.rand_like(x[..., :1]) >= self.share)
        places = coordinates(grid[0], grid[1], x.device)  # (N, 2): a hidden patch must still know where it is
        return x + torch.sin(places @ self.waves + self.phases)


class TransformerDecoder(PatchTransformer):
    """The paper's Transformer decoder, with two options: a `narrow` width is cheaper, and `hide` hides some patches."""

    def __init__(self, dim: int, features: int, layers: int, heads: int, narrow: int = 0, hide: float = 0.0) -> None:
        width = narrow or features
        super().__init__(dim, features, width, layers, heads)
        self.widen = nn.Linear(width, features) if narrow else nn.Identity()
        self.hide = Hide(width, hide) if hide else None

    def earlier_patches(self, target: Tensor) -> Tensor:
        x = super().earlier_patches(target)
        return x if self.hide is None else self.hide(x, target.shape[1:3])

    def forward(self, slots: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        y, masks = super().forward(slots, target)
        return self.widen(y), masks


class Model(Dinosaur):
    """Dinosaur with the additions that its Config turns on. With all off, the two give exactly the same results."""

    config: Config

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.block = config.supervised_block if self.frozen.supervised else config.vit_block

    def make_projection(self, features: int) -> nn.Module:
        c = self.config
        return projection(features, c.dim, norm=c.input_norm or not c.final_norm, mlp=c.input_mlp)

    def make_decoder(self, features: int, h: int, w: int) -> Any:
        c = self.config
        if c.decoder == "transformer" and (c.narrow or c.hide):
            return TransformerDecoder(c.dim, features, c.layers, c.heads, c.narrow, c.hide)
        return super().make_decoder(features, h, w)

    @torch.no_grad()
    def encode(self, video: Tensor) -> Tensor:
        # A supervised ViT classifies from its class token only, so its last blocks lose the patches' positions.
        # Slots made from those features cannot tell the MLP decoder where an object is.
        # The earlier blocks still have the positions.
        features = self.frozen(video.flatten(0, 1), depth=self.block or None)  # (BT, h, w, E)
        if self.config.final_norm:  # this also shrinks outliers: some ViTs give a few patches ten times the norm
            features = F.layer_norm(features, [self.frozen.dim]) if self.block else self.frozen.norm(features)
        return features.unflatten(0, video.shape[:2])

    def decode(self, slots: Tensor, target: Tensor, attention: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Decode as in dinosaur.py, but with --target_scale and --top_k.

        On sampled patches or on a smaller target, the decoder gives no full masks.
        Then we return the masks of slot attention instead.
        """
        c = self.config
        _, h, w, _ = target.shape
        # With a smaller target, the decoder relies more on the slots.
        if c.decoder == "transformer" and c.target_scale != 1 and self.training:
            smaller = math.ceil(h * c.target_scale), math.ceil(w * c.target_scale)
            target = F.interpolate(target.movedim(3, 1), smaller, mode="bicubic").movedim(1, 3)
            y, _ = self.decoder(slots, target)
            return y, target.flatten(1, 2), attention
        if c.decoder == "mlp" and 0 < c.top_k < c.slots:
            return self.decode_top(slots, target, attention)
        return super().decode(slots, target, attention)

    def decode_top(self, slots: Tensor, target: Tensor, attention: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Reconstruct each patch from only the k slots that attend to it most. This saves decoding the other slots."""
        c, rows = self.config, target.flatten(1, 2)
        is_sampled = c.sample and self.training
        patches = dinosaur.some_patches(target, c.sample if is_sampled else 0)
        positions = self.decoder.positions(*attention.shape[2:])[patches]
        top = attention.flatten(2)[..., patches].topk(c.top_k, dim=1).indices  # (B, k, N)
        chosen = [F.embedding(ids, own) for ids, own in zip(top, slots, strict=True)]  # each photo's own slots
        y, masks = self.decoder.paint(torch.stack(chosen), positions)  # (B, N, E), (B, k, N)
        if is_sampled:
            return y, rows[:, patches], attention
        return y, rows, torch.zeros_like(attention).flatten(2).scatter(1, top, masks).view_as(attention)
