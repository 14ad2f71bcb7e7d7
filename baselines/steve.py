"""STEVE: Simple Unsupervised Object-Centric Learning for Complex and Naturalistic Videos (Singh et al.,
NeurIPS 2022, arXiv 2205.14065).

The idea: combine SAVi's tracking (savi.py) with SLATE's decoder (slate.py). A discrete autoencoder (dVAE) turns each
frame into tokens. A Transformer predicts these tokens one after another, like a language model, with the frame's
slots as its prompt. This decoder is strong enough to learn from plain video, with no flow or depth. But it needs
much time and memory, because every token attends to all earlier tokens.

    frame t -> ResNet -> ConvGRU -> slot attention -> slots -> predictor -> on to frame t + 1
       |                                                |
       +-> dVAE encoder -> tokens -- shifted by one --> Transformer -> next token     L_CE
                             +-> dVAE decoder -> frame                                L_dVAE

    --motion flow          STEVE-m: adds MoTok's motion loss on the slots' attention (MoTok's Table 3, on TRI-PD)
    --decoder perceiver    STEVE-p: tokens attend to the slots, but not to each other (MoTok's Table E)

Shapes: B clips, T frames, H x W pixels, N positions (a quarter of each side), L tokens from a
vocabulary of M, K slots of dimension D, C motion segments.

This is the version that the MoTok paper compares with (its Appendix D.2). It has MoTok's encoder, slots and
schedule, and SLATE's dVAE and Transformer. These parts differ from their papers in the same ways as in motok.py
and slate.py. The main differences are:
  - The losses are means, not sums, so the motion loss counts for more. All weights share one learning rate.
  - One sample of Gumbel noise gives both the soft tokens that the dVAE decodes and the tokens to predict.
  - The Transformer is PyTorch's own, and the position encoding starts as random waves.
  - The `quick` and `gpu` presets use the Muon optimiser, mirrored clips, a higher weight for the motion loss, and
    additions from savi.py and slate.py. Without the additions, a short run only cuts each frame into tiles.

On one GPU, the `paper` preset needs --grad_accum. On MOVi-E, the logits of one batch take 6 GB, and training
needs several tensors of that size.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import motok
from additions.motok_plus import with_colour
from baselines import savi, slate

# ---- Settings ----------------------------------------------------------------------------------


@dataclass
class Config(slate.Config):
    """SLATE's settings, and these. The defaults are MoTok's Appendix D for MOVi-E."""

    decoder: Literal["transformer", "perceiver"] = "transformer"  # perceiver makes STEVE-p
    motion: Literal["none", "plane", "flow", "parallax", "salient", "files", "gt", "all"] = "none"  # for STEVE-m
    motion_weight: float = 1.0  # weight of STEVE-m's motion loss; lower it if the motion masks are poor
    channels: int = 64  # width of the ResNet's first two stages; the last two have twice that
    blocks: int = 2  # residual blocks in each of the four stages; 2 makes a ResNet-18
    memory: int = 128  # channels of the ConvGRU
    hidden: int = 192  # width of the decoder
    # These differ from SLATE's:
    slots: int = 24
    dim: int = 64  # the slot dimension; a multiple of 8
    iterations: int = 1  # rounds of competition among the slots in each frame
    frames: int = 6  # frames in a training clip; more frames teach tracking, but each adds to the cost
    steps: int = 76_000
    lr: float = 5e-4
    warmup: int = 3000
    half_life: int = 50_000
    boxes: ClassVar[bool] = False  # these two options of SAVi are not STEVE's
    forget: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.height % 8 or self.width % 8 or self.dim % 8 or self.channels % 8 or self.hidden % self.heads:
            raise ValueError(
                "--height, --width, --dim and --channels must be multiples of 8; --hidden must be a multiple of --heads"
            )
        if self.dropout >= 1 or self.hide > 1 or self.vae_width < 1:
            raise ValueError("--dropout must be below 1, --hide at most 1, and --vae_width above 0")


def preset(name: str, data: str) -> Config:
    """`paper` is MoTok's Appendix D. `quick` takes minutes on a CPU, and `gpu` is `quick` made wider and longer."""
    c = Config(slots=11 if data in ("movi_a", "movi_b", "movi_c") else 24)
    if name != "paper":
        c = replace(
            c, slots=c.slots if data.startswith(("movi", "scenes")) else 8,
            motion_weight=8.0, channels=16, blocks=1, memory=32,
            dim=48, hidden=48, layers=1, heads=2, dropout=0.0, tokens=64, vae_width=16, vae_depth=0,
            patch=4, cooling=300, height=64, width=64, frames=2, flip=True,
            head_start=True, centre=True, colour=True, palette=True, hide=0.9,
            steps=1500, batch_size=4, optimizer="muon", warmup=50, schedule="linear",
        )  # fmt: skip
    if name == "gpu":
        c = replace(
            c, channels=32, blocks=2, memory=64, dim=64, hidden=128, layers=4, heads=4, dropout=0.1, tokens=512,
            vae_width=32, vae_depth=1, patch=8, cooling=3000, height=128, width=128, frames=3,
            steps=20_000, batch_size=16, warmup=500,
        )  # fmt: skip
    if name == "paper" and data in ("tri_pd", "kitti"):
        height, width, steps = (480, 968, 58_000) if data == "tri_pd" else (368, 1248, 19_000)
        return replace(c, slots=45, height=height, width=width, frames=5, steps=steps, batch_size=8, clip=0.05)
    if data in ("coco", "voc"):
        return replace(c, frames=1)
    return c


# ---- From slots to tokens ----------------------------------------------------------------------


class Decoder(nn.Module):
    """o_l = Transformer(z_<l; slots): a language model over the tokens, which reads the slots by cross-attention."""

    def __init__(self, tokens: int, dim: int, hidden: int, heads: int, dropout: float, layers: int, h: int, w: int):
        """With no `layers` it is the perceiver."""
        super().__init__()
        dictionary = nn.Embedding(tokens + 1, hidden)  # the last is for the start of a frame
        self.places = motok.Queries(hidden, h, w)
        self.dictionary = dictionary  # saved optimisers know the weights in this order
        self.dropout, self.prompt = nn.Dropout(dropout), nn.Linear(dim, hidden, bias=False)
        self.blocks = slate.CausalBlocks(hidden, layers, heads, dropout)
        if not layers:
            self.mix = nn.TransformerEncoderLayer(hidden, heads, 4 * hidden, dropout, batch_first=True, norm_first=True)
            self.read = nn.MultiheadAttention(hidden, heads, batch_first=True)
        self.head = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, tokens, bias=False))

    def forward(self, ids: Tensor, slots: Tensor, hide: float = 0.0) -> Tensor:
        """The true tokens (B, h, w) and slots (B, K, D) give each token's logits (B, L, M)."""
        # Two things keep a token from seeing its own answer: the row is shifted by one, and
        # attention cannot look ahead. So all L predictions can be made, and learned from, at once.
        start = self.dictionary.num_embeddings - 1
        shifted = F.pad(ids.flatten(1)[:, :-1], (1, 0), value=start)
        if hide:
            shifted = shifted.masked_fill(torch.rand(shifted.shape, device=ids.device) < hide, start)
        x = self.dropout(self.dictionary(shifted) + self.places(ids[:, None]))  # (B, L, hidden)
        prompt = self.prompt(slots)
        if self.blocks:
            return self.head(self.blocks(x, prompt))

        # MoTok's Algorithm 1: the slots attend to each other, and tokens only read them.
        queries, keys = (F.layer_norm(y, y.shape[-1:]) for y in (x, self.mix(prompt)))
        x, _ = self.read(queries, keys, keys, need_weights=False)
        return self.head(x)


# ---- The model ---------------------------------------------------------------------------------


class Model(savi.Tracker):
    """STEVE. A batch holds "video" (B, T, 3, H, W) in 0..1, and to train STEVE-m, "motion" (B, T, H, W)."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        c = config
        self.needs = ["video"] if c.motion == "none" else ["video", "motion"]
        cooling = c.cooling * c.batch_size * c.frames
        self.dvae = slate.DVAE(c.tokens, c.vae_width, c.vae_depth, c.patch, cooling, c.palette)
        layers = c.layers if c.decoder == "transformer" else 0
        rows, columns = c.height // c.patch, c.width // c.patch
        self.decoder = Decoder(c.tokens, c.dim, c.hidden, c.heads, c.dropout, layers, rows, columns)

    def forward(self, batch: dict[str, Tensor], state: Any = None) -> dict[str, Any]:
        """Slots (B, T, K, D), masks (B, T, K, H / 4, W / 4), tokens and the state; in training, also the losses."""
        B, T, _, H, W = batch["video"].shape
        tracked, masks, state = self.track(batch, state)  # (B, T, K, D), (B, T, K, N)
        out = {"slots": tracked, "masks": masks.unflatten(3, (H // 4, W // 4)), "state": state}

        frames = batch["video"].flatten(0, 1) * 2 - 1  # (BT, 3, H, W), -1 to 1
        ids, reconstruction = self.dvae(frames)
        out |= {"tokens": ids.unflatten(0, (B, T)), "reconstruction": reconstruction.unflatten(0, (B, T))}
        if not self.training:
            return out

        prompt = tracked.flatten(0, 1)
        if self.config.colour:
            prompt = with_colour(prompt, masks.flatten(0, 1), batch["video"].flatten(0, 1))

        # Ids have no gradient, so the slots cannot ask for tokens that suit them better. MoTok's can: its Eq. 8.
        logits = self.decoder(ids, prompt, self.config.hide)  # (BT, L, M)
        losses = slate.both_losses(frames, reconstruction, ids, logits)
        loss = losses["dvae"] + losses["tokens"]
        if "motion" in self.needs:  # MoTok's Eq. 1-2
            moving = motok.segments(batch["motion"].flatten(0, 1), count=max(32, self.config.slots + 8))
            losses["motion"] = motok.matched_loss(motok.motion_cost(masks.flatten(0, 1), moving), moving)
            loss = loss + self.config.motion_weight * losses["motion"]
        return out | {"loss": loss, "losses": losses}
