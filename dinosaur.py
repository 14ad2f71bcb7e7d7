"""DINOSAUR: Bridging the Gap to Real-World Object-Centric Learning (Seitzer et al., ICLR 2023,
arXiv 2209.14860).

The idea. A slot is a vector that learns to describe one object. The slots compete for the patches of a photo,
and must then reconstruct it. If the target is pixels, they split a real photo by colour and position.
So DINOSAUR's target is the features of a frozen, self-supervised vision transformer (ViT). These features
are similar all over a dog, whatever its fur and the light. The easiest way to reconstruct them is
to give the dog one slot.

    photo -> frozen ViT -> features h -> slot attention -> slots z -> decoder -> y, and masks
                               |                                                 |
                               +-------------------- Eq. 1: |y - h|^2 -----------+

Shapes: B photos of H x W pixels, h x w = N patches, features of dimension E, K slots of dimension D.
Batches have a time axis T, as for video. Here the frames are taken as separate photos.

Read SlotAttention, BroadcastMLP (Eq. 2) and Dinosaur.forward (Eq. 1). `--model dinosaur` builds Dinosaur, so your
edits show in the next run. Lines marked "Ours" help a short run, and are off under `--preset paper`.

Departures from the paper, which students can skip:
  - Eq. 1 is a mean square, as in the authors' code.
  - In evaluation every photo starts from the same random slots, so that scores repeat.
  - The MLP decoder's position code starts as random waves, and is resized for other grids.
  - The Transformer decoder's masks are the mean over its heads, as in the authors' code. That code
    starts all blocks with the same weights; here each has its own.
  - Layers start as PyTorch has them; that code has Xavier's rule for the projections, and the MLPs' biases at 0.
  - The learning rate decays from the first step, not from the end of the warm-up, so it is 7% below the authors'.
  - `paper` has the paper's ViT-B/8 on MOVi, and 250,000 steps on VOC. The authors' configs have ViT-S/8 and 300,000.
  - MOVi's frames are enlarged bilinearly, not bicubically.
  - DINOv2's position code is resized as in the `transformers` library. DINOv2's own code shifts the grid
    by 0.1, and its features differ from these by 2.8%.
"""

import re
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

# ---- Grouping (Section 3, Appendix C.1) --------------------------------------------------------


class SlotAttention(nn.Module):
    """K slots divide N features between them, in a few rounds (Locatello et al. 2020)."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(dim))
        self.log_std = nn.Parameter(torch.zeros(dim))
        self.query = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, dim, bias=False))
        self.norm = nn.LayerNorm(dim)
        self.key, self.value = nn.Linear(dim, dim, bias=False), nn.Linear(dim, dim, bias=False)
        self.gru = nn.GRUCell(dim, dim)
        self.mlp = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.ReLU(), nn.Linear(4 * dim, dim))

    @torch.no_grad()
    def start_as_k_means(self) -> None:
        """Ours. Choose the initial weights so that a round is roughly a step of soft k-means.

        With random weights, the model must first learn that a slot should keep what it read, and look for it again.
        """
        for layer in self.query[1], self.key, self.value:  # a slot attends to the features that are similar to it
            nn.init.eye_(layer.get_parameter("weight"))
        for weight in self.gru.weight_ih, self.gru.weight_hh, self.mlp.get_parameter("3.weight"):  # little noise
            weight *= 0.1
        _, _, candidate = self.gru.weight_ih.chunk(3)  # the GRU stacks its reset gate, update gate and candidate
        _, update_gate, _ = self.gru.bias_ih.chunk(3)
        candidate += 0.7 * torch.eye(len(candidate))  # the GRU proposes what the slot read,
        update_gate.fill_(-2)  # and keeps only 12% of the old slot

    def first_slots(self, photos: int, slots: int) -> Tensor:
        """All slots start as samples of one Gaussian. No slot has a fixed role, so you can choose their number."""
        if self.training:
            noise = torch.randn(photos, slots, len(self.mean), device=self.mean.device)
        else:
            noise = torch.randn(slots, len(self.mean), generator=torch.Generator().manual_seed(0))
            noise = noise.to(self.mean.device).expand(photos, -1, -1)
        return self.mean + self.log_std.exp() * noise

    def warmed(self, slots: Tensor, features: Tensor, iterations: int) -> Tensor:
        """Ours. Run some rounds with no gradient, as in BO-QSA (Jia et al. 2023).

        More rounds give better masks. But a gradient that passes through many rounds is slow and noisy.
        """
        if not iterations:
            return slots
        with torch.no_grad():
            moved, _ = self(slots, features, iterations)
        return slots + (moved - slots).detach()  # this has the value of `moved`, and `mean` still gets a gradient

    def forward(self, slots: Tensor, features: Tensor, iterations: int = 3) -> tuple[Tensor, Tensor]:
        """Slots (B, K, D) and features (B, N, D) give new slots, and masks (B, K, N)."""
        x = self.norm(features)
        for _ in range(iterations):
            # logits = query(slots) @ key(x)^T / sqrt(D): how well each slot fits each patch.
            # For speed, we multiply the K queries by the key's matrix, and not the N patches. The result is equal.
            queries = self.query(slots) @ self.key.weight  # (B, K, D)
            logits = queries @ x.mT / x.shape[-1] ** 0.5  # (B, K, N)

            # A Transformer would take this softmax over patches, and every slot could then look at
            # the same object. Over slots, each patch has one unit of attention to give away, so
            # what one slot wins the others lose. This competition is what separates objects.
            masks = logits.float().softmax(dim=1)

            # read = weights @ value(x). This is a mean and not a sum, so that a slot on the large sky and a
            # slot on a small cup read vectors of the same scale. For speed, `value` comes after the mean.
            weights = F.normalize(masks + 1e-8, p=1, dim=2)  # each slot's weights now sum to 1
            read = self.value(weights @ x)  # (B, K, D)

            # A GRU learns how far each slot should move towards what it read.
            rows = self.gru(read.flatten(0, 1).to(slots.dtype), slots.flatten(0, 1))  # a row for each slot
            slots = rows.view_as(slots)
            slots = slots.float() + self.mlp(slots)
        return slots, masks


# ---- Decoders (Section 3, Appendix C.1) --------------------------------------------------------
# Each takes slots (B, K, D) and the target (B, h, w, E), and gives its guess y (B, N, E) and masks (B, K, N).


class BroadcastMLP(nn.Module):
    """The MLP decoder. For each patch, each slot predicts a feature and a mask logit, alpha. In plain form:

        x = mlp(slots[:, :, None] + positions)            # (B, K, N, hidden): every slot with every patch
        guesses, alpha = to_feature(x), to_alpha(x)       # (B, K, N, E), (B, K, N)
        masks = alpha.softmax(dim=1)                      # over the slots
        y = (guesses * masks[..., None]).sum(dim=1)       # Eq. 2: (B, N, E)

    `paint` computes the same result faster, in two places that are marked "For speed".
    """

    def __init__(self, dim: int, features: int, hidden: int, layers: int, h: int, w: int) -> None:
        super().__init__()
        # The position code starts as random waves, so that neighbours are similar.
        # From pure noise, the model would need many steps to learn this.
        grid = torch.cartesian_prod(torch.linspace(-1, 1, h), torch.linspace(-1, 1, w))  # (N, 2)
        waves = torch.sin(grid @ torch.randn(2, dim) * 2 + torch.rand(dim) * 6.28)
        self.table = nn.Parameter(waves.T.reshape(1, dim, h, w))
        self.first = nn.Linear(dim, hidden)
        self.middle = nn.ModuleList(nn.Linear(hidden, hidden) for _ in range(layers - 2))
        self.feature, self.alpha = nn.Linear(hidden, features), nn.Linear(hidden, 1, bias=False)

    def positions(self, h: int, w: int) -> Tensor:
        """The learned code of each patch of an h x w grid: (N, D)."""
        table = F.interpolate(self.table, (h, w), mode="bilinear")  # (1, D, h, w)
        return table[0].flatten(1).T

    def forward(self, slots: Tensor, target: Tensor, patches: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Predict all patches, or only those whose numbers are given."""
        _, h, w, _ = target.shape  # this decoder sees only the target's size
        return self.paint(slots[:, :, None], self.positions(h, w)[patches])

    def paint(self, slots: Tensor, positions: Tensor, bias: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """Slots (B, K, 1, D) are copied to all positions (N, D). Only baselines/ passes a `bias` for alpha."""
        # x = MLP(z_k + p_n), for every slot z_k and position p_n.
        # For speed: the first layer is a matrix A, and A (z + p) = A z + A p. That is K + N products, not K x N.
        x = (self.first(slots) + F.linear(positions, self.first.weight)).relu_()  # (B, K, N, hidden)
        for layer in self.middle:
            x = layer(x).relu()

        # Eq. 2: y = sum_k y_k m_k, with m_k = softmax_k(alpha_k) and the guess y_k = feature(x_k).
        # The slots compete again, now to predict each patch. Their shares m_k are the decoder's masks.
        alpha = self.alpha(x)[..., 0].float()
        masks = (alpha + bias).softmax(dim=1)  # (B, K, N)

        # For speed: `feature` is linear and the masks sum to 1, so it can run once after the sum, and not K times.
        weighted = x * masks[..., None].to(x.dtype)
        return self.feature(weighted.sum(dim=1)), masks


def some_patches(target: Tensor, sample: int) -> Tensor | slice:
    """Ours. The MLP predicts each patch alone, so a few random patches give the same gradient on average."""
    _, h, w, _ = target.shape
    if not sample:
        return slice(None)
    return torch.randperm(h * w, device=target.device)[:sample]


class DecoderBlock(nn.Module):
    """A pre-norm Transformer decoder block: attention to earlier patches, attention to the slots, and an MLP."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.earlier = nn.MultiheadAttention(dim, heads, batch_first=True)
        self.slots = nn.MultiheadAttention(dim, heads, batch_first=True)
        self.mlp = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.ReLU(), nn.Linear(4 * dim, dim))

    def forward(self, x: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        normed = self.norm1(x)
        read, _ = self.earlier(normed, normed, normed, attn_mask=future, is_causal=True, need_weights=False)
        x = x + read
        read, attention = self.slots(self.norm2(x), slots, slots)  # (B, N, E), (B, N, K)
        x = x + read
        return x + self.mlp(x), attention


class PatchTransformer(nn.Module):
    """The Transformer decoder, y_n = Decoder(h_<n; z). It predicts a patch from the slots and the earlier patches."""

    def __init__(self, dim: int, features: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"--heads must divide the decoder's width, {width}")
        self.start = nn.Parameter(torch.randn(1, 1, features) * 0.02)
        self.embed_patches = nn.Sequential(nn.Linear(features, width, bias=False), nn.LayerNorm(width))
        self.embed_slots = nn.Sequential(nn.Linear(dim, width, bias=False), nn.LayerNorm(width))
        self.blocks = nn.ModuleList(DecoderBlock(width, heads) for _ in range(layers))

    def forward(self, slots: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        x = self.earlier_patches(target)  # (B, N, width)
        slots = self.embed_slots(slots)  # (B, K, width)
        for block in self.blocks:
            x, attention = block(x, slots)
        return x, attention.mT.float()  # the masks are the last block's attention to the slots

    def earlier_patches(self, target: Tensor) -> Tensor:
        """The patches shifted by one, so that none sees its own answer. They already contain their positions."""
        patches = target.flatten(1, -2)  # (B, N, E), row by row
        start = self.start.expand(len(target), -1, -1)
        return self.embed_patches(torch.cat([start, patches[:, :-1]], dim=1))


# ---- Settings ----------------------------------------------------------------------------------


@dataclass
class Config:
    """The defaults are the paper's for COCO (Table 14). Each line is also a flag, with its comment as help."""

    encoder: str = "dino_vitb16"  # a name from ENCODERS in dinosaur.py, or the hub name or file of a ViT-S, B or L
    slots: int = 7  # too few merge objects, too many split them into parts
    dim: int = 256  # the slot dimension
    iterations: int = 3  # rounds of competition among the slots
    decoder: Literal["mlp", "transformer"] = "transformer"  # the transformer tends to join similar objects
    layers: int = 4  # linear layers of the MLP decoder, or blocks of the Transformer decoder
    hidden: int = 2048  # width of the MLP decoder
    heads: int = 8  # attention heads of the Transformer decoder
    masks: Literal["decoder", "attention"] = "decoder"  # which masks are scored and drawn (Table 13)

    height: int = 224  # photos are resized and cropped to this many rows
    width: int = 224  # and this many columns
    frames: int = 9  # on video data, how many frames of each clip become photos
    flip: bool = True  # mirror half of the training samples; doubles the feature cache
    crop: bool = False  # crop photos at random, not centrally; features can then not be cached
    steps: int = 500_000  # updates of the weights; more is better
    batch_size: int = 64  # samples in a step, over all processes
    optimizer: Literal["adam", "muon"] = "adam"  # muon learns more in a short run
    lr: float = 4e-4  # peak learning rate; lower it if the loss jumps
    warmup: int = 10_000  # steps over which the learning rate rises to its peak
    schedule: Literal["exponential", "linear", "cosine"] = "exponential"  # how the learning rate then falls
    half_life: int = 100_000  # steps in which the exponential schedule halves the learning rate
    clip: float = 1.0  # largest gradient norm allowed

    # Ours: aids for short runs, and for small data sets.
    sample: int = 0  # MLP decoder: train on this many random patches in a step; 0 is all
    final_norm: bool = False  # take the features after the ViT's last LayerNorm, not before
    head_start: bool = False  # slot attention starts as soft k-means, and not with random weights
    warm_iterations: int = 0  # rounds of competition with no gradient, before the --iterations that have one
    photo_count: int = 0  # if the clips are few, take more than --frames of each, up to this many photos in all
    max_epochs: int = 0  # shorten the run to this many passes over the different photos; 0 or --steps turns it off

    def __post_init__(self) -> None:
        if self.layers < 2 and self.decoder == "mlp":
            raise ValueError("--layers must be 2 or more for the MLP decoder")


# ---- The model ---------------------------------------------------------------------------------


class Dinosaur(nn.Module):
    """The paper's model. Give it a Config, or the settings that differ from the paper's: Dinosaur(slots=5).

    A batch holds "video" (B, T, 3, H, W) in 0..1, or its "features" from `encode`.
    """

    temporal = False  # it trains on photos, and is scored photo by photo

    def __init__(self, config: Config | None = None, **settings: Any) -> None:
        super().__init__()
        self.config = c = replace(config or Config(), **settings)
        self.needs = ["video"]  # what train.py is to put into a batch
        self.frozen = ViT(c.encoder)  # if it could learn, it would make Eq. 1 zero with constant features
        features, patch = self.frozen.dim, self.frozen.patch
        if c.height % patch or c.width % patch:
            raise ValueError(f"--height and --width must be multiples of the encoder's patch, {patch}")
        self.project = self.make_projection(features)
        self.slot_attention = SlotAttention(c.dim)
        if c.head_start:  # Ours.
            self.slot_attention.start_as_k_means()
        self.decoder = self.make_decoder(features, c.height // patch, c.width // patch)

    def make_projection(self, features: int) -> nn.Module:
        """From a feature's dimension to a slot's."""
        layers = nn.LayerNorm(features), nn.Linear(features, features), nn.ReLU(), nn.Linear(features, self.config.dim)
        return nn.Sequential(*layers)

    def make_decoder(self, features: int, h: int, w: int) -> Any:
        c = self.config
        if c.decoder == "mlp":
            return BroadcastMLP(c.dim, features, c.hidden, c.layers, h, w)
        if c.decoder == "transformer":
            return PatchTransformer(c.dim, features, features, c.layers, c.heads)
        raise ValueError(f"--decoder {c.decoder} is not built anywhere; add it to make_decoder")

    def frozen_encoder(self) -> "ViT":
        """With this and `encode`, train.py caches the features and keeps the ViT out of checkpoints."""
        return self.frozen

    @torch.no_grad()
    def encode(self, video: Tensor) -> Tensor:
        """The ViT's features, (B, T, h, w, E). They are the target of Eq. 1."""
        features = self.frozen(video.flatten(0, 1))  # (BT, h, w, E)
        # Ours. In some ViTs, a few features are ten times as large as the rest. They would dominate Eq. 1.
        if self.config.final_norm:
            features = self.frozen.norm(features)
        return features.unflatten(0, video.shape[:2])

    def input_and_target(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The paper's idea: the features are both what the slots read and what they must reconstruct."""
        features = batch["features"] if "features" in batch else self.encode(batch["video"])
        features = features.float()
        return features, features

    def group(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Features (B, h, w, E) give slots (B, K, D), and slot attention's masks (B, K, h, w)."""
        c = self.config
        x = self.project(features.flatten(1, 2))  # (B, N, D)
        slots = self.slot_attention.first_slots(len(x), c.slots)
        slots = self.slot_attention.warmed(slots, x, c.warm_iterations)  # Ours.
        slots, attention = self.slot_attention(slots, x, c.iterations)
        return slots, attention.unflatten(2, features.shape[1:3])

    def decode(self, slots: Tensor, target: Tensor, attention: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """y and the target, each (BT, N, E), and the decoder's masks in the shape of slot attention's."""
        c, rows = self.config, target.flatten(1, 2)

        if c.sample and c.decoder == "mlp" and self.training:  # Ours. Here N counts only the sampled patches
            patches = some_patches(target, c.sample)
            y, _ = self.decoder(slots, target, patches)
            return y, rows[:, patches], attention  # a few patches do not give whole masks

        y, masks = self.decoder(slots, target)
        return y, rows, masks.reshape(attention.shape)

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Any]:
        """The loss and its terms, slots (B, T, K, D), masks (B, T, K, h, w), and both sides of Eq. 1."""
        features, target = self.input_and_target(batch)
        B, T = features.shape[:2]
        features, target = features.flatten(0, 1), target.flatten(0, 1)  # (BT, h, w, E) each

        slots, attention = self.group(features)
        y, target, decoder_masks = self.decode(slots, target, attention)
        masks = attention if self.config.masks == "attention" else decoder_masks  # Table 13 scores both

        # Eq. 1: L_rec = |y - h|^2, where y = Decoder(z).
        # A term that you add to `losses` is trained on, logged and plotted under its name.
        losses = {"features": F.mse_loss(y.float(), target)}
        out = {"slots": slots.unflatten(0, (B, T)), "masks": masks.unflatten(0, (B, T)), "y": y, "target": target}
        return out | {"loss": sum(losses.values()), "losses": losses}


Model = Dinosaur  # the name by which train.py builds a file's model

# ---- Presets ------------------------------------------------------------------------------------


def preset(name: str, data: str) -> Config:
    """`paper` is Table 14. `quick` is sized for minutes on a CPU, and `gpu` is `quick` made wider and longer."""
    many = 24 if data.startswith(("movi_d", "movi_e", "scenes")) else 11  # slots for rendered scenes
    if name == "paper":
        if data.startswith("movi"):
            return Config(encoder="dino_vitb8", slots=many, dim=128, decoder="mlp", hidden=1024, flip=False)
        if data == "voc":
            return Config(slots=6, heads=4, crop=True, steps=250_000)
        return Config()

    c = Config(encoder="dinov2_small", dim=128, decoder="mlp", layers=3, hidden=256, masks="attention")
    c = replace(c, frames=1, flip=False, steps=2400, batch_size=16, lr=1e-3, warmup=100, schedule="linear")
    # Ours. The last line keeps a small data set from being learned by heart.
    c = replace(c, optimizer="muon", sample=32, final_norm=True)
    c = replace(c, head_start=True, warm_iterations=4, iterations=2)
    c = replace(c, photo_count=1600, max_epochs=32)
    if data.startswith(("movi", "toy", "shapes", "scenes", "npy")):
        c = replace(c, slots=min(many, 20), steps=1600)  # spare slots split objects (Table 10)
    if data.startswith(("movi", "scenes")):  # few of their clips are scored
        c = replace(c, frames=2)
    if name == "gpu":
        c = replace(c, dim=256, hidden=1024, flip=True, steps=40_000, batch_size=64, lr=4e-4, warmup=1000)
        c = replace(c, sample=64, photo_count=15_000, max_epochs=200)
    if data in ("folder", "davis", "kitti", "tri_pd"):
        c = replace(c, frames=32)
    return c


# ---- The frozen encoder (Section 3, Appendix C.1) ----------------------------------------------
# A standard ViT, and the loading of its published weights. There is no new idea in it.
# A ViT's class token and register tokens are extra inputs beside the patches. They are not MoTok's tokens.

ENCODERS = {  # short names for --encoder; any other is a repository on the hub, a file or a folder
    "dino_vits8": "timm/vit_small_patch8_224.dino",
    "dino_vits16": "timm/vit_small_patch16_224.dino",
    "dino_vitb8": "timm/vit_base_patch8_224.dino",
    "dino_vitb16": "timm/vit_base_patch16_224.dino",
    "dinov2_small": "facebook/dinov2-small",
    "dinov2_base": "facebook/dinov2-base",
    "supervised_vits16": "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "supervised_vitb16": "google/vit-base-patch16-224",
}
ENDINGS = ".safetensors", ".pth", ".pt", ".bin"


class Block(nn.Module):
    """One Transformer block: attention between the patches, and then an MLP on each patch."""

    def __init__(self, dim: int, eps: float, scaled: bool) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(dim, eps), nn.LayerNorm(dim, eps)
        self.qkv, self.proj = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.fc1, self.fc2 = nn.Linear(dim, 4 * dim), nn.Linear(4 * dim, dim)
        # DINOv2 has a learned scale on each branch; the others have none.
        self.scale1, self.scale2 = (nn.Parameter(torch.ones(dim)) if scaled else 1.0 for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm1(x)).unflatten(2, (3, -1, 64))  # (B, 1 + N, 3, heads, 64)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        read = F.scaled_dot_product_attention(q, k, v)  # softmax(q k^T / 8) v: (B, heads, 1 + N, 64)
        read = read.transpose(1, 2).flatten(2)  # (B, 1 + N, E)
        x = x + self.scale1 * self.proj(read)
        hidden = F.gelu(self.fc1(self.norm2(x)))
        return x + self.scale2 * self.fc2(hidden)


# timm and transformers name the same tensors differently. These turn either's names into ours.
RENAMES = {
    r"^(module\.|backbone\.|dinov2\.)+": "",
    r"^vit\.|embeddings\.(?=cls|pos|patch)|attn\.|mlp\.|attention\.attention\.": "",
    r"patch_embed\.proj|patch_embeddings\.projection": "patchify",
    r"pos_embed|position_embeddings": "positions",
    r"encoder\.layer": "blocks",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layernorm": "norm",
    r"attention\.output\.dense": "proj",
    r"intermediate\.dense": "fc1",
    r"output\.dense": "fc2",
    r"(?:layer_scale|ls)(\d)\.(?:lambda1|gamma)": r"scale\1",
}


class ViT(nn.Module):
    """A pretrained vision transformer (Dosovitskiy et al. 2021). Its sizes come from its weights."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.file, weights = read_weights(name)
        # The ImageNet classifiers saw pixels in -1..1; the DINO models saw them standardised.
        self.supervised = "classifier.weight" in weights or "head.weight" in weights
        mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
        if self.supervised:
            mean, std = [0.5] * 3, [0.5] * 3
        self.mean = nn.Buffer(torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.std = nn.Buffer(torch.tensor(std).view(3, 1, 1), persistent=False)
        eps = 1e-12 if "classifier.weight" in weights else 1e-6
        if any("reg" in key for key in weights):
            raise ValueError(f"--encoder {self.file} has register tokens, which this ViT lacks")
        try:
            self.dim, _, self.patch, _ = weights["patchify.weight"].shape
            if self.dim > 1024:
                raise ValueError(f"--encoder {self.file} is wider than a ViT-L, so its heads may not be 64 wide")
            depth = 1 + max(int(key.split(".")[1]) for key in weights if key.startswith("blocks."))
            self.patchify = nn.Conv2d(3, self.dim, self.patch, self.patch)
            self.cls_token = nn.Parameter(weights["cls_token"].float())
            self.positions = nn.Parameter(weights["positions"].float())  # (1, 1 + side * side, E)
            self.blocks = nn.ModuleList(Block(self.dim, eps, "blocks.0.scale1" in weights) for _ in range(depth))
            self.norm = nn.LayerNorm(self.dim, eps)
            # Every tensor must be found. A half-random encoder would train without complaint.
            self.load_state_dict({key: weights[key] for key in self.state_dict()})
        except KeyError as key:
            raise ValueError(f"--encoder {self.file} is not a whole ViT: it lacks {key}") from None
        self.requires_grad_(False).eval()

    def forward(self, photos: Tensor, depth: int | None = None) -> Tensor:
        """Photos (B, 3, H, W) in 0..1 give the output (B, h, w, E) of the last block, or of block `depth`."""
        x = self.embed(photos)
        for block in self.blocks[:depth]:
            x = block(x)
        return x[:, 1:].unflatten(1, (photos.shape[2] // self.patch, -1))  # the class token has no place in the photo

    def embed(self, photos: Tensor) -> Tensor:
        """What the first block reads: the class token, and then each patch with its position. (B, 1 + N, E)."""
        x = self.patchify((photos - self.mean) / self.std)  # (B, E, h, w)
        grid, side = x.shape[2:], round((self.positions.shape[1] - 1) ** 0.5)
        positions = self.positions[:, 1:].mT.unflatten(2, (side, side))  # learned for one size of photo
        x = x + F.interpolate(positions, grid, mode="bicubic")
        patches = x.flatten(2).mT  # (B, N, E)
        class_token = self.cls_token + self.positions[:, :1]
        return torch.cat([class_token.expand(len(x), -1, -1), patches], dim=1)


def find_weights(name: str) -> Path:
    """The file that `name` stands for, downloaded if need be."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    path = Path(name).expanduser()
    if path.is_dir():  # as save_pretrained writes it, or the hub's cache, which notes missing files as empty ones
        for ending in ENDINGS:
            files = {file.resolve(): file for file in path.rglob(f"*{ending}") if file.stat().st_size}
            if len(files) == 1:
                return files.popitem()[1]
            if files:
                break
        raise OSError(f"that folder has {len(files)} files of weights; give the one .safetensors or .pth file")
    if path.exists():
        return path
    if path.suffix in ENDINGS or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):  # nor is it a name on the hub
        raise OSError("there is no such file or folder")
    on_hub = ENCODERS.get(name, name), "model.safetensors"
    if not try_to_load_from_cache(*on_hub):
        get_hf_file_metadata(hf_hub_url(*on_hub))  # with no network this fails at once, where a download would retry
    return Path(hf_hub_download(*on_hub))


def read_weights(name: str) -> tuple[Path, dict[str, Tensor]]:
    """The encoder's file, and its tensors under our names."""
    from safetensors.torch import load_file

    # DINO's training also saves its flags, and its learning rates as NumPy numbers, under NumPy's old or new name.
    number: Any = np.float64().__reduce__()[0]
    harmless = [Namespace, np.dtype, np.dtypes.Float64DType, number, (number, "numpy.core.multiarray.scalar")]
    try:
        file = find_weights(name)
        with torch.serialization.safe_globals(harmless):
            found = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
        for wrapper in ("teacher", "model", "state_dict"):  # a training run keeps the weights under one of these
            found = found.get(wrapper, found)
    except Exception as error:  # the hub and both formats each have their own kinds
        cause = str(error).strip().partition("\n")[0]
        if re.search("Connect|Proxy|SSL|Offline|LocalEntry", type(error).__name__):
            url = f"https://huggingface.co/{ENCODERS.get(name, name)}/resolve/main/model.safetensors"
            cause = f"no trusted connection to the hub; go online once, or save {url} and give that file as --encoder"
        raise OSError(f"cannot load the encoder {name}: {cause}") from None
    weights = {}
    for key, tensor in found.items():
        for pattern, ours in RENAMES.items():
            key = re.sub(pattern, ours, key)
        weights[key] = tensor
    for key in [key for key in weights if ".query." in key]:  # transformers keeps q, k and v apart
        parts = [key.replace("query", part) for part in ("query", "key", "value")]
        if all(part in weights for part in parts):
            weights[key.replace("query", "qkv")] = torch.cat([weights[part] for part in parts])
    return file, weights


if __name__ == "__main__":
    model = Dinosaur(preset("quick", "coco"))  # downloads DINOv2-small once, 88 MB
    out = model({"video": torch.rand(2, 1, 3, 224, 224)})
    out["loss"].backward()
    print("slots", tuple(out["slots"].shape), "masks", tuple(out["masks"].shape), "loss", out["loss"].item())
