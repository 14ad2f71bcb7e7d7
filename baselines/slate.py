"""SLATE: Illiterate DALL-E Learns to Compose (Singh et al., ICLR 2022, arXiv 2110.11405).

The idea: treat an image as a text, and the slots as the prompt for that text. A small discrete autoencoder (dVAE)
turns the image into a sequence of tokens. A Transformer must then predict each token from the earlier tokens.
It can learn about the rest of the image only through the slots.

Slot Attention's decoder is weak on purpose: it decodes each slot separately. SLATE's decoder is strong and combines
the slots freely, so it can handle texture. But the tokens are learned from pixels. Like pixels, they do not say
which parts belong to the same object. DINOSAUR keeps this decoder and changes the target.

    image -> dVAE encoder -> tokens -> dVAE decoder -> image                    L_dVAE
                               |
                           embeddings -> slot attention -> slots, and masks
                               |                             |
                               +-- shifted by one --> Transformer -> next token   L_ST

Shapes: B images of H x W pixels, h x w = N tokens from a vocabulary of M, K slots of dimension D.
A batch has a time axis T, as for every model here. SLATE treats the frames as separate images.

The `paper` preset is the baseline in the DINOSAUR paper (its Table 16). This file differs from the code of
SLATE's authors in these ways:
  - Both losses are means, not sums. They train separate weights, so their balance matters only for gradient clipping.
  - All weights share one learning rate, so the dVAE also gets the warmup and the decay. The gradient is clipped
    by its length, not by its largest entry.
  - One sample of Gumbel noise gives both the soft tokens that the dVAE decodes and the tokens to predict. The
    authors sample twice. In evaluation there is no noise, and every image starts from the same slots.
  - The Transformer is PyTorch's own, with PyTorch's initialisation. The authors also normalise the residual path
    of the first block. The position encoding starts as random waves, not as white noise.
  - Pixel values go from -1 to 1, not from 0 to 1. Frames are taken from a clip at even intervals, not at random.
  - The `quick` and `gpu` presets use the Muon optimiser, mirrored images, and the additions below. Without the
    additions, a short run only cuts each image into tiles.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from additions.motok_plus import with_colour
from baselines.savi import centred, start_as_k_means
from motok import Queries, mlp
from slot_attention import SlotAttention

# ---- Settings ----------------------------------------------------------------------------------


@dataclass
class Config:
    """The defaults are DINOSAUR's Table 16 for MOVi-C. Each comment is also its flag's help."""

    slots: int = 11  # the most objects in a scene, plus one for the background
    dim: int = 192  # the slot dimension, and the width of the Transformer
    iterations: int = 7  # rounds of competition among the slots
    layers: int = 8  # blocks of the Transformer
    heads: int = 4  # attention heads of the Transformer
    dropout: float = 0.1  # share of activations that are set to zero in training
    tokens: int = 4096  # size of the dVAE's vocabulary
    patch: Literal[2, 4, 8] = 4  # pixels on a side of one token; 8 makes the decoder over four times cheaper
    vae_width: int = 64  # channels of the dVAE
    vae_depth: int = 2  # extra 1x1 layers in the dVAE: 2N in the encoder, and N at each size in the decoder
    cooling: int = 30_000  # steps over which the Gumbel-softmax temperature falls from 1 to 0.1
    height: int = 128  # images are resized and cropped to this many rows
    width: int = 128  # and this many columns; both are multiples of --patch
    frames: int = 9  # on video data, how many frames of each clip become images
    flip: bool = False  # mirror half of the training samples
    steps: int = 200_000  # updates of the weights; more is better
    batch_size: int = 64  # samples in a step, over all processes
    optimizer: Literal["adam", "muon"] = "adam"  # muon gets further in a short run
    lr: float = 3e-4  # peak learning rate; lower it if the loss jumps
    warmup: int = 30_000  # steps over which the learning rate rises to its peak
    schedule: Literal["exponential", "linear", "cosine"] = "exponential"  # how the learning rate falls
    half_life: int = 250_000  # steps in which the exponential schedule halves the learning rate
    clip: float = 1.0  # largest gradient norm allowed
    # Options that the papers lack:
    head_start: bool = False  # slot attention starts out as k-means
    centre: bool = False  # subtract each image's mean feature before the slots read it; see `centred` in savi.py
    colour: bool = False  # the decoder is told each slot's mean colour and place; see `with_colour` in motok_plus.py
    palette: bool = False  # tokens start out as colours, and the target tokens get no noise; see `palette_encoder`
    hide: float = 0.0  # share of the earlier tokens hidden from the decoder in training, so it must use the slots
    masks: ClassVar[str] = "attention"  # whose masks are scored

    def __post_init__(self) -> None:
        if self.height % self.patch or self.width % self.patch or self.dim % self.heads:
            raise ValueError("--height and --width must be multiples of --patch; --dim must be a multiple of --heads")
        if self.dropout >= 1 or self.hide > 1 or self.vae_width < 1:
            raise ValueError("--dropout must be below 1, --hide at most 1, and --vae_width above 0")


def preset(name: str, data: str) -> Config:
    """`paper` is Table 16. `quick` takes minutes on a CPU, and `gpu` is `quick` made wider and longer."""
    slots = 24 if data.startswith(("movi_d", "movi_e", "scenes")) else 11
    if name == "paper":  # for photos the table has both 7 and 11 slots
        return Config(slots=7, heads=8) if data in ("coco", "voc") else Config(slots=slots)
    quick = Config(
        slots=slots if data.startswith(("movi", "scenes")) else 7, dim=48, iterations=3, layers=1, heads=2, dropout=0.0,
        tokens=64, vae_width=16, vae_depth=0, cooling=300, height=64, width=64, flip=True,
        head_start=True, centre=True, colour=True, palette=True, hide=0.9,
        steps=3000, batch_size=8, optimizer="muon", lr=1e-3, warmup=50, schedule="linear",
    )  # fmt: skip
    if name == "gpu":
        return replace(
            quick, dim=128, layers=4, heads=4, dropout=0.1, tokens=512, vae_width=32, vae_depth=1, cooling=4000,
            steps=40_000, batch_size=32, lr=5e-4, warmup=1000,
        )  # fmt: skip
    return quick


# ---- From pixels to tokens ---------------------------------------------------------------------


def layer(inputs: int, outputs: int, kernel: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(1, outputs), nn.ReLU())


def gumbel_softmax(logits: Tensor, temperature: Tensor | float) -> Tensor:
    """A draw from softmax(logits) over axis 1 that has a gradient (Jang et al. 2017).

    With Gumbel noise added, the largest logit is a fair draw. But an argmax has no gradient, so a
    softmax stands in for it. Warm, that is a blend which learns well; cold, it is nearly one token.
    """
    # z = softmax((logits + g) / tau), with g = -log(-log(u)) and u uniform in 0..1
    uniform = torch.rand(logits.shape, device=logits.device).clamp(1e-20, 1 - 1e-7)
    noise = -torch.log(-torch.log(uniform))
    return ((logits.float() + noise) / temperature).softmax(dim=1)


class DVAE(nn.Module):
    """A discrete VAE: each square of pixels becomes one of M tokens, and the tokens must give the image back."""

    def __init__(self, tokens: int, width: int, depth: int, patch: int, cooling: int, palette: bool = False) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.PixelUnshuffle(patch), layer(3 * patch**2, width))
        self.encoder.extend(layer(width, width) for _ in range(2 * depth + 2))
        self.encoder.append(nn.Conv2d(width, tokens, 1))
        self.palette = palette
        if palette:
            self.encoder = palette_encoder(tokens, patch)
        self.decoder = layer(tokens, width)
        for _ in range(int(math.log2(patch))):  # each round doubles the rows and columns
            self.decoder.append(layer(width, width, 3))
            self.decoder.extend(layer(width, width) for _ in range(depth))
            self.decoder.extend([layer(width, 4 * width), nn.PixelShuffle(2)])
        self.decoder.append(nn.Conv2d(width, 3, 1))
        # It counts the images that it has learned from, so it cools in any loop, and a checkpoint keeps the count.
        self.cooling, self.seen = cooling, nn.Buffer(torch.tensor(0))

    def temperature(self) -> Tensor:
        """tau falls from 1 to 0.1 along half a cosine, over the first `cooling` images."""
        done = (self.seen / max(self.cooling, 1)).clamp(max=1)
        return 0.1 + 0.9 * (1 + torch.cos(math.pi * done)) / 2

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Images (B, 3, H, W) give the tokens' ids (B, H / patch, W / patch), and the reconstruction."""
        logits = self.encoder(images)  # (B, M, H / patch, W / patch)
        if self.training:
            z = gumbel_softmax(logits, self.temperature())
            processes = dist.get_world_size() if dist.is_initialized() else 1
            self.seen.add_(len(images) * processes)
        else:  # no noise, so that scores repeat
            z = (logits.float() / self.temperature()).softmax(dim=1)
        scores = logits if self.palette else z
        return scores.argmax(dim=1), self.decoder(z)


# ---- From tokens to slots, and back ------------------------------------------------------------


class Embedding(nn.Module):
    """u_i = Dictionary(z_i) + p_i: a learned vector for each token, plus one for each place."""

    def __init__(self, tokens: int, dim: int, h: int, w: int) -> None:
        super().__init__()
        dictionary = nn.Embedding(tokens, dim)
        self.places = Queries(dim, h, w)
        self.dictionary = dictionary  # saved optimisers know the weights in this order

    def forward(self, ids: Tensor, hide: float = 0.0) -> Tensor:
        """Ids (B, h, w) give (B, N, D), row by row. Of a token that is hidden, only its place is left."""
        words = self.dictionary(ids.flatten(1))
        if hide:
            words = words * (torch.rand_like(words[..., :1]) >= hide)
        return words + self.places(ids[:, None])


class CausalBlocks(nn.ModuleList):
    """A Transformer's blocks. In each, a token reads the earlier tokens, reads the slots, and thinks."""

    def __init__(self, dim: int, layers: int, heads: int, dropout: float) -> None:
        super().__init__()
        for _ in range(layers):
            self.append(nn.TransformerDecoderLayer(dim, heads, 4 * dim, dropout, batch_first=True, norm_first=True))

    def forward(self, x: Tensor, prompt: Tensor) -> Tensor:
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        for block in self:
            x = block(x, prompt, tgt_mask=future, tgt_is_causal=True)
        return x


class Decoder(nn.Module):
    """o_i = Transformer(u_<i; slots): a language model over the tokens, which reads the slots by cross-attention."""

    def __init__(self, tokens: int, dim: int, layers: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.start = nn.Parameter(torch.randn(1, 1, dim))
        self.prompt = nn.Linear(dim, dim, bias=False)
        self.blocks = CausalBlocks(dim, layers, heads, dropout)
        self.head = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, tokens, bias=False))

    def forward(self, embedded: Tensor, slots: Tensor) -> Tensor:
        """The true tokens' embeddings (B, N, D) and slots (B, K, D) give each token's logits (B, N, M)."""
        # Two things keep a token from seeing its own answer: the row is shifted by one, and
        # attention cannot look ahead. So all N predictions can be made, and learned from, at once.
        x = torch.cat([self.start.expand(len(embedded), -1, -1), embedded[:, :-1]], dim=1)
        return self.head(self.blocks(x, self.prompt(slots)))


def both_losses(images: Tensor, reconstruction: Tensor, ids: Tensor, logits: Tensor) -> dict[str, Tensor]:
    # L = L_dVAE + L_ST = |image - reconstruction|^2 + mean_i CrossEntropy(z_i, o_i)
    pixels = F.mse_loss(reconstruction.float(), images)
    return {"dvae": pixels, "tokens": F.cross_entropy(logits.flatten(0, 1).float(), ids.flatten())}


# ---- Additions, which make minutes of training enough. `paper` has none ------------------------


def palette_encoder(tokens: int, patch: int) -> nn.Sequential:
    """A dVAE encoder that starts out naming the nearest of M random colours. The paper's ends a short run with
    five or six tokens in use, too few to tell a red thing from a pink one."""
    colours, layer = torch.rand(tokens, 3) * 2 - 1, nn.Conv2d(3, tokens, 1)
    # logit = -10 |x - colour|^2, less the term |x|^2, which is the same for all tokens
    layer.load_state_dict({"weight": 20 * colours[..., None, None], "bias": -10 * colours.square().sum(1)})
    return nn.Sequential(nn.AvgPool2d(patch), layer)


# ---- The model ---------------------------------------------------------------------------------


class Model(nn.Module):
    """SLATE. A batch holds "video" (B, T, 3, H, W) in 0..1."""

    temporal = False  # it trains on images, and is scored image by image

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = c = config
        self.needs = ["video"]
        self.dvae = DVAE(c.tokens, c.vae_width, c.vae_depth, c.patch, c.cooling * c.batch_size, c.palette)
        self.embedding = Embedding(c.tokens, c.dim, c.height // c.patch, c.width // c.patch)
        self.dropout = nn.Dropout(c.dropout)
        self.mlp = mlp(c.dim, c.dim)
        self.slot_attention = SlotAttention(c.dim, c.iterations, widening=1)
        if c.head_start:
            start_as_k_means(self.slot_attention)
        self.decoder = Decoder(c.tokens, c.dim, c.layers, c.heads, c.dropout)

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Any]:
        """Slots (B, T, K, D), masks (B, T, K, h, w) and tokens; in training, also the losses."""
        c = self.config
        B, T = batch["video"].shape[:2]
        images = batch["video"].flatten(0, 1) * 2 - 1  # (BT, 3, H, W), -1 to 1
        ids, reconstruction = self.dvae(images)

        # Ids have no gradient, so from here on nothing reaches the dVAE. The slots cannot ask for
        # tokens that suit them better. MoTok's can: that is its Eq. 8.
        embedded = self.dropout(self.embedding(ids))  # (BT, N, D)
        first = self.slot_attention.first_slots(B * T, c.slots)
        features = self.mlp(embedded)
        if c.centre:
            features = centred(features)
        slots, masks = self.slot_attention(first, features)

        # This decoder paints no alpha, so the masks are slot attention's.
        masks = masks.unflatten(2, ids.shape[1:])  # (BT, K, h, w)
        found = {"slots": slots, "masks": masks, "tokens": ids, "reconstruction": reconstruction}
        out: dict[str, Any] = {name: x.unflatten(0, (B, T)) for name, x in found.items()}
        if not self.training:
            return out

        # Without their colours, the slots learn at once to tell things from the ground, and only far later apart.
        if c.colour:
            slots = with_colour(slots, masks.flatten(2), batch["video"].flatten(0, 1), c.patch)
        if c.hide:
            embedded = self.dropout(self.embedding(ids, c.hide))

        logits = self.decoder(embedded, slots)  # (BT, N, M)
        losses = both_losses(images, reconstruction, ids, logits)
        return out | {"loss": losses["dvae"] + losses["tokens"], "losses": losses}
