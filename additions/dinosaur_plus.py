"""--model dinosaur_plus: our variant of DINOSAUR. It has a cheaper input layer, and turns on the steps after training.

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
    """The paper's settings, and these. The defaults change nothing."""

    input_mlp: bool = True  # off, one linear layer stands before the slots, at a quarter of the cost
    top_k: int = 0  # MLP decoder: draw a patch from its k most attentive slots only; 0 is all
    zoom: float = 1.0  # outside training, enlarge photos by this much, for finer masks
    extra_iterations: int = 0  # outside training, let the slots compete for this many more rounds
    smooth: int = 0  # outside training, spread masks over like patches this many times
    refine: int = 0  # outside training, fit masks to the photo's edges, at this short side; 0 is off
    target_scale: float = 1.0  # Transformer decoder: train it on a map with sides this much shorter, as in Table 12
    narrow: int = 0  # Transformer decoder: work at this width, not at the features'; 0 is the paper's
    hide: float = 0.0  # Transformer decoder: share of the earlier patches that training hides from it
    supervised_block: int = 0  # take a supervised ViT's features from this block; 0 is its last; see `encode`
    vit_block: int = 0  # the same for any other ViT

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.target_scale <= 1 or self.hide > 1:
            raise ValueError("--target_scale must be above 0, and it and --hide at most 1")


def preset(name: str, data: str) -> Config:
    """The sizes of dinosaur.preset, with the additions that suit the data."""
    c = Config(**asdict(dinosaur.preset(name, data)))
    if name == "paper":
        return c
    c = replace(c, input_mlp=False, supervised_block=9, extra_iterations=4)
    if data.startswith(("movi", "toy", "shapes", "scenes", "npy")):
        return c  # smoothing would join their small objects, and a zoom on their small frames would show nothing new
    return replace(c, zoom=1.5, smooth=12, refine=160)


def projection(features: int, dim: int, norm: bool, mlp: bool) -> nn.Sequential:
    """The paper's layers before the slots, of which the first `norm` and the `mlp` can be left out."""
    layers = nn.Sequential()
    if norm:
        layers.append(nn.LayerNorm(features))
    if mlp:
        layers.extend([nn.Linear(features, features), nn.ReLU()])
    return layers.append(nn.Linear(features, dim))


class Hide(nn.Module):
    """A patch is much like the one before it, so the Transformer first learns to copy
    its neighbours, and needs the slots only far later. With most neighbours hidden it needs them at once."""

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
    """It can work at a `narrow` width, which is cheaper than the features', and `hide` a share of the patches."""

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
    """Dinosaur with the additions that its Config turns on. With none, the two are equal to the last bit."""

    config: Config

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.block = config.supervised_block if self.frozen.supervised else config.vit_block

    def make_projection(self, features: int) -> nn.Module:
        c = self.config
        return projection(features, c.dim, norm=not c.final_norm, mlp=c.input_mlp)

    def make_decoder(self, features: int, h: int, w: int) -> Any:
        c = self.config
        if c.decoder == "transformer" and (c.narrow or c.hide):
            return TransformerDecoder(c.dim, features, c.layers, c.heads, c.narrow, c.hide)
        return super().make_decoder(features, h, w)

    @torch.no_grad()
    def encode(self, video: Tensor) -> Tensor:
        # A classifier reads only its class token, so in its last blocks the patches forget where they
        # are. Slots made from them cannot tell the MLP decoder where to draw. Earlier blocks still know.
        features = self.frozen(video.flatten(0, 1), depth=self.block or None)  # (BT, h, w, E)
        if self.config.final_norm:  # it also tames the few patches that some ViTs make ten times as long
            features = F.layer_norm(features, [self.frozen.dim]) if self.block else self.frozen.norm(features)
        return features.unflatten(0, video.shape[:2])

    def decode(self, slots: Tensor, target: Tensor, attention: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A sample or a smaller map has no whole masks, so there slot attention's stand in."""
        c = self.config
        _, h, w, _ = target.shape
        if c.decoder == "transformer" and c.target_scale != 1 and self.training:  # it then leans more on the slots
            smaller = math.ceil(h * c.target_scale), math.ceil(w * c.target_scale)
            target = F.interpolate(target.movedim(3, 1), smaller, mode="bicubic").movedim(1, 3)
            y, _ = self.decoder(slots, target)
            return y, target.flatten(1, 2), attention
        if c.decoder == "mlp" and 0 < c.top_k < c.slots:
            return self.decode_top(slots, target, attention)
        return super().decode(slots, target, attention)

    def decode_top(self, slots: Tensor, target: Tensor, attention: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Only a patch's k most attentive slots draw it, which saves the others' work."""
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
