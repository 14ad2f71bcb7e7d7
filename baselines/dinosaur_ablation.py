"""Why DINOSAUR reconstructs features, and why its encoder is frozen (Seitzer et al., ICLR 2023, Table 5).

Two flags change these two choices. --target sets what the slots reconstruct. --vit keeps the ViT encoder frozen,
fine-tunes it, or trains a new one. This gives six models, and the paper finds that only one of them works:

                     --target pixels      --target features
    --vit frozen     masks are stripes    works: this is DINOSAUR
    --vit tuned      masks are stripes    features collapse
    --vit new        training diverges    training diverges

"Collapse" means that the encoder gives nearly the same feature to every patch. To watch it happen, run this
command, and open curves.png in the run's folder:

    python train.py --model dinosaur_ablation --data shapes --vit tuned --batch_size 2 --steps 150

The loss falls far below the loss with a frozen encoder. This looks like success, but look at `loss_flat` too.
That is the loss of simply predicting the photo's mean feature for every patch, and it also falls. So the encoder
has made all its features alike, and the slots have nothing left to explain.

The paper draws pixels with a CNN, which learns slowly. So we add `--target patches`. There DINOSAUR's own MLP
decoder predicts the pixels of each patch, and nothing but the target differs from DINOSAUR.

Shapes: B photos, h x w = N patches, features of dimension E, K slots of dimension D.

This file differs from the paper in the same ways as dinosaur.py. The `quick` preset also has a small pixel decoder.
Training the ViT costs a hundred times as much as using cached features. On a CPU, use few steps and a small batch.
"""

import copy
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn

import dinosaur
from additions import dinosaur_plus
from baselines.savi import BroadcastDecoder, blended


@dataclass
class Config(dinosaur_plus.Config):
    """DINOSAUR's settings, and these."""

    target: Literal["features", "pixels", "patches"] = "features"  # what to reconstruct; patches: pixels, by the MLP
    vit: Literal["frozen", "tuned", "new"] = "frozen"  # keep the ViT fixed, fine-tune it, or train it from scratch
    tuning: float = 0.1  # with --vit tuned: the ViT's learning rate is --lr times this factor
    doublings: int = 4  # with --target pixels: the decoder starts at 8x8 pixels, and doubles that size N times
    channels: int = 64  # with --target pixels: width of the decoder

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decoder != "mlp" or self.top_k or self.crop:
            raise ValueError("--decoder transformer, --top_k and --crop do not work here; use --model dinosaur_plus")


def preset(name: str, data: str) -> Config:
    """That of dinosaur.py, with the MLP decoder as in Appendix C.1. With no flag, this model trains as that one."""
    c = Config(**asdict(replace(dinosaur.preset(name, data), decoder="mlp", crop=False)), input_norm=True)
    return replace(c, doublings=2, channels=16) if name == "quick" else c


def start_anew(vit: dinosaur.ViT) -> None:
    """Forget all that pretraining taught."""
    for name, p in vit.named_parameters():
        if p.ndim > 1:
            nn.init.normal_(p, std=0.02)
        else:  # biases start at 0, and the scales of norms and branches at 1
            nn.init.constant_(p, 0.0 if name.endswith("bias") else 1.0)


class Model(dinosaur_plus.Model):
    """A batch holds "video" (B, T, 3, H, W) in 0..1, and may hold the frozen encoder's "features" too."""

    config: Config

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        c = config
        self.needs = ["video", "features"]
        if c.target == "pixels":  # Slot Attention's own decoder (Appendix C.2)
            self.decoder = BroadcastDecoder(c.dim, 3, c.channels, c.doublings + 1, kernel=5, strided=c.doublings)
        if c.target == "patches":
            patch = self.frozen.patch
            self.decoder = self.make_decoder(3 * patch**2, c.height // patch, c.width // patch)

        # The copy learns. The original stays, as the target of a new encoder and for the k-means baseline.
        self.learner = None if c.vit == "frozen" else copy.deepcopy(self.frozen).requires_grad_(True)
        if self.learner is not None:
            if c.vit == "new":
                start_anew(self.learner)
            self.learner.norm.requires_grad_(c.final_norm)
            self.own_rates = {"learner.": c.tuning if c.vit == "tuned" else 1.0}  # see make_optimizers in train.py

    def input_and_target(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        c, video = self.config, batch["video"]
        features, target = super().input_and_target(batch)
        if self.learner is not None:
            features = self.learner(video.flatten(0, 1), depth=self.block or None).unflatten(0, video.shape[:2])
            if c.final_norm:
                features = self.learner.norm(features)

        # A tuned encoder makes its own target, and the gradient reaches it from that side too. So it can
        # lower the loss by making the target easy. A new encoder is given the pretrained one's.
        if c.vit == "tuned":
            target = features.float()
        if c.target == "pixels":
            target = video * 2 - 1
        if c.target == "patches":  # all the pixels of a patch become one vector
            target = F.pixel_unshuffle(video * 2 - 1, self.frozen.patch).movedim(2, 4)  # (B, T, h, w, 3 x patch^2)
        return features, target

    def decode(self, slots: Tensor, target: Tensor, attention: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.config.target != "pixels":
            return super().decode(slots, target, attention)
        picture, masks = blended(*self.decoder(slots, 8, 8))  # (BT, 3, side, side), (BT, K, side, side)
        shrunk = F.interpolate(target, picture.shape[2:], mode="bilinear")
        return picture.flatten(2).mT, shrunk.flatten(2).mT, masks

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Any]:
        """DINOSAUR's, with more to look at."""
        c, out = self.config, super().forward(batch)
        B, T = batch["video"].shape[:2]
        if c.target == "pixels":
            side = 8 * 2**c.doublings
            out["reconstruction"] = out["y"].mT.reshape(B, T, 3, side, side)
        if c.target == "patches" and not self.training:  # training predicts only a sample of the patches
            patches = out["y"].mT.reshape(B, T, -1, *out["masks"].shape[3:])  # (B, T, 3 x patch^2, h, w)
            out["reconstruction"] = F.pixel_shuffle(patches, self.frozen.patch)
        if c.target != "features":
            out["losses"]["pixels"] = out["losses"].pop("features")
        out["losses"]["flat"] = out["target"].detach().var(dim=1, correction=0).mean()  # it is only logged
        return out
