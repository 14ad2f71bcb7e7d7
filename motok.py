"""MoTok: Object Discovery from Motion-Guided Tokens (Bao et al., CVPR 2023, arXiv 2303.15555).

A few vectors, the slots, compete for the positions of each frame and are handed on to the next
frame. Two things push each slot onto one object. Together the slots must redraw the frame, not
as pixels but as a map of learned tokens. And wherever something moves, one slot's attention must
match its outline. What is learned on moving things carries over to things that stand still.

    frames -> ResNet -> ConvGRU -> slot attention -> slots -> slot decoder -> F
       |                                 |                                    |  Eq. 8
       |                          attention masks <- Eq. 1-2 -> motion masks  |
       +----> VQ-VAE encoder -> nearest token (Eq. 6) -> z_q <----------------+
                                                          +-> VQ-VAE decoder -> frames (Eq. 7)

Shapes: B clips, T frames, H x W pixels, h x w = N positions (a quarter of each side), K slots,
D numbers in a slot, M tokens of E numbers, C motion segments. In the paper's formulas, S are the
slots, W their attention masks, and F the map that they draw.

Where the authors' code adds to the paper or differs from it, this file follows the code in these:
  - A position code, a LayerNorm and an MLP stand between the ConvGRU and the slots.
  - A slot takes in what it read through a GRU cell and an MLP. The first frame is read twice.
  - The norms of Eq. 7-9 are mean squares, and the cross-entropy of Eq. 2 is a mean over positions.
  - The perceiver's cross-attention has one head. The VQ-VAE has two residual blocks a side.
It follows the paper, against that code, in these:
  - The ResNet's widths, the one-layer ConvGRU and perceiver, and the learned first slots.
  - Eq. 1-2 match each frame alone and sum over its real masks. Frames are then averaged; the
    code averages masks and sums clips, so that its loss grows with the batch.
It departs from both in these:
  - `--motion flow` finds the motion masks by geometry, not with a trained detector. They are
    averaged down to the grid, not sampled, so that small objects survive.
  - The slots attend to each other before every read, in a stock pre-norm layer; the code does
    so only between frames.
  - LayerNorm acts on each position alone and the decoder's queries are resized, so that one set of
    weights serves any frame size. The queries have no dropout, and the VQ-VAE no final tanh.
  - At the start the queries are smooth, the ConvGRU's memory is short, and tokens have the scale
    of the encoder's output. In evaluation, BatchNorm uses its running statistics.
  - The `quick` preset, but not `paper`, adds Centroids, a Dice term, mirroring and the Muon optimiser.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

# ---- Settings ----------------------------------------------------------------------------------

# What each reconstruction space (Section 3.3) asks of the data, and how many channels that has.
SPACES = {
    "vq": ["video"],
    "rgb": ["video"],
    "flow": ["flow"],
    "depth": ["depth"],
    "flow_depth": ["flow", "depth"],
    "vq_flow": ["flow"],
}
CHANNELS = {"video": 3, "flow": 2, "depth": 1}
Space = Literal["vq", "rgb", "flow", "depth", "flow_depth", "vq_flow"]


@dataclass
class Config:
    """The defaults are the paper's for MOVi-E (Appendix D). Each comment is also its flag's help."""

    slots: int = 24  # the most objects in a scene, plus one for the background
    decoder: Literal["linear", "cnn", "transformer", "perceiver"] = "perceiver"  # how slots become a map
    space: Space = "vq"  # what the slots must redraw
    motion: Literal["flow", "files", "gt", "all", "none"] = "flow"  # source of the motion masks
    channels: int = 64  # width of the ResNet's first two stages; the last two have twice that
    blocks: int = 2  # residual blocks in each of the four stages; 2 makes a ResNet-18
    memory: int = 128  # channels of the ConvGRU
    dim: int = 64  # numbers in a slot; a multiple of 8
    tokens: int = 64  # size of the codebook; more for richer scenes
    token_dim: int = 64  # numbers in a token, and the width of the VQ-VAE and pixel decoder
    motion_weight: float = 1.0  # lambda of Eq. 10; lower it if the motion masks are poor
    contrast_weight: float = 0.05  # lambda_c of Eq. 10; 0 turns Eq. 9 off
    centroids: bool = False  # not in the paper: k-means guides the attention; see Centroids
    dice: float = 0.0  # not in the paper: weight of an overlap term in the motion loss
    height: int = 128  # frames are resized to this many rows
    width: int = 128  # and this many columns; both are multiples of 4
    frames: int = 6  # frames in a training clip; more teaches tracking, and costs in proportion
    flip: bool = False  # mirror half of the training samples; helps on small data sets
    steps: int = 76_000  # updates of the weights; more is better
    batch_size: int = 64  # samples in a step, over all processes
    optimizer: Literal["adam", "muon"] = "adam"  # muon gets further in a short run
    lr: float = 5e-4  # peak learning rate; lower it if the loss jumps
    warmup: int = 3000  # steps over which the rate rises to its peak
    schedule: Literal["exponential", "linear", "cosine"] = "exponential"  # how the rate then falls
    half_life: int = 50_000  # steps in which the exponential schedule halves the rate
    clip: float = 1.0  # longest gradient allowed

    def __post_init__(self) -> None:
        if self.height % 4 or self.width % 4 or self.dim % 8:
            raise ValueError("--height and --width must be multiples of 4, and --dim of 8")


def preset(name: str, data: str) -> Config:
    """`paper` is Appendix D, with 500 epochs counted in steps. `quick` takes minutes on a CPU.

    On KITTI the paper starts from a TRI-PD run (Section 4.4): pass one as --init_from.
    """
    slots = 11 if data in ("movi_a", "movi_b", "movi_c") else 24
    if name == "paper":
        driving = Config(slots=45, tokens=128, frames=5, batch_size=8, clip=0.05)
        return {
            "tri_pd": replace(driving, height=480, width=968, steps=58_000, motion="files"),
            "kitti": replace(driving, height=368, width=1248, steps=19_000, motion="files"),
            "coco": Config(frames=1, motion="none"),
            "voc": Config(frames=1, motion="none"),
        }.get(data, Config(slots=slots))
    quick = Config(
        slots=8, channels=16, blocks=1, memory=32, dim=48, token_dim=16, motion_weight=8.0, centroids=True,
        dice=0.15, height=64, width=64, frames=2, flip=True,
        steps=2000, batch_size=8, optimizer="muon", lr=1e-3, warmup=40, schedule="linear",
    )  # fmt: skip
    if data.startswith("movi"):  # small objects need the full size
        return replace(quick, slots=slots, height=128, width=128, batch_size=4)
    return {
        "tri_pd": replace(quick, slots=16, height=96, width=192, batch_size=4, motion="files"),
        "kitti": replace(quick, slots=16, height=64, width=216, batch_size=4),
        "folder": replace(quick, slots=6, height=96, width=160, frames=3, batch_size=3, steps=1000),
        "coco": replace(quick, frames=1, motion="none"),
        "voc": replace(quick, frames=1, motion="none"),
    }.get(data, quick)


# ---- Encoder (Section 3.1) ---------------------------------------------------------------------


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    """A convolution and its BatchNorm, which would cancel a bias."""
    layer = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


def mlp(dim: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, hidden), nn.ReLU(), nn.Linear(hidden, dim))


def coordinates(h: int, w: int) -> Tensor:
    """The (y, x) of every position, from -1 to 1: (N, 2)."""
    return torch.cartesian_prod(torch.linspace(-1, 1, h), torch.linspace(-1, 1, w))


class Residual(nn.Module):
    """ResNet's basic block. The VQ-VAE's has a second kernel of 1."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> None:
        super().__init__()
        self.body = nn.Sequential(conv(inputs, outputs, 3, stride), nn.ReLU(), conv(outputs, outputs, kernel))
        self.skip = nn.Identity() if (inputs, stride) == (outputs, 1) else conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.skip(x) + self.body(x))


def resnet(channels: int, blocks: int) -> nn.Sequential:
    """H^t = f_enc(I^t). Only the stem and the first block stride: masks need a fine grid."""
    widths = [channels] * 2 * blocks + [2 * channels] * 2 * blocks
    layers = [conv(3, channels, 7, stride=2), nn.ReLU(), Residual(channels, channels, stride=2)]
    return nn.Sequential(*layers, *map(Residual, widths[:-1], widths[1:]))


class ConvGRU(nn.Module):
    """A GRU at every position, with 3x3 convolutions for gates: a memory that can see motion."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.gates = nn.Conv2d(inputs + hidden, 2 * hidden, 3, padding=1)
        self.candidate = nn.Conv2d(inputs + hidden, hidden, 3, padding=1)
        # Start with a short memory. A long one would still be filling when a training clip ends,
        # and the later frames of a long clip would then look unlike anything seen in training.
        nn.init.constant_(self.gates.get_parameter("bias")[hidden:], 2.0)

    def forward(self, x: Tensor, memory: Tensor) -> Tensor:
        """H'^t = ConvGRU(R^(t-1), H^t), which is also the next memory R^t."""
        reset, update = self.gates(torch.cat([x, memory], 1)).sigmoid().chunk(2, 1)
        candidate = self.candidate(torch.cat([x, reset * memory], 1)).tanh()
        return memory + update * (candidate - memory)  # (B, hidden, h, w)


# ---- Slots (Section 3.1) -----------------------------------------------------------------------


class SlotAttention(nn.Module):
    """One read of a frame by the slots (Locatello et al. 2020)."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.query = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, dim, bias=False))
        self.key_value = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * dim, bias=False))
        self.gru = nn.GRUCell(dim, dim)
        self.mlp = mlp(dim, 2 * dim)

    def forward(self, slots: Tensor, features: Tensor, bias: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """Slots (B, K, D) and features (B, N, D) give new slots, and masks (B, K, N)."""
        keys, values = self.key_value(features).chunk(2, -1)  # (B, N, D) each
        logits = self.query(slots) @ keys.mT / keys.shape[-1] ** 0.5 + bias  # (B, K, N)

        # A Transformer would take this softmax over positions, and every slot could then look at
        # the same object. Over slots, each position has one unit of attention to give away, so
        # what one slot wins the others lose. This competition is what separates objects.
        masks = logits.float().softmax(dim=1)  # W^t

        # S^t = W^t v(H'^t), as a mean: a slot that holds the sky is no louder than one with a cup.
        read = F.normalize(masks + 1e-8, p=1, dim=2) @ values  # (B, K, D)
        slots = self.gru(read.flatten(0, 1).to(slots.dtype), slots.flatten(0, 1)).view_as(slots)
        return slots.float() + self.mlp(slots), masks


class Centroids(nn.Module):
    """Not in the paper: a head start for short runs, from k-means.

    Slot attention must first learn how to cluster and how to track. Here each position also gets a
    small embedding, and a slot is drawn to the positions near the mean of those it held last. That
    clusters and tracks from the first step on, so only the embedding is left to learn.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.embed = nn.Linear(dim, 16)
        self.place = nn.Parameter(torch.eye(2, 16))  # near positions start out with near embeddings

    def forward(self, features: Tensor, grid: Tensor, centres: Tensor | None, slots: int) -> tuple[Tensor, Tensor]:
        """The positions' embeddings (B, N, 16), and each slot's pull on them (B, K, N)."""
        x = (self.embed(features) + grid @ self.place).float()
        if centres is None:  # seeds: the most ordinary position, then always the farthest from those taken
            clips, picks = torch.arange(len(x), device=x.device), []
            pick = (x - x.mean(1, keepdim=True)).square().sum(-1).argmin(1)  # (B,)
            gap = torch.full_like(x[..., 0], torch.inf)  # (B, N)
            for _ in range(slots):
                picks.append(x[clips, pick])
                gap = gap.minimum((x - picks[-1][:, None]).detach().square().sum(-1))
                pick = gap.argmax(1)
            centres = torch.stack(picks, 1)  # (B, K, 16)
        # -|x - centre|^2, less the term |x|^2, which is the same for all slots. The two
        # terms left are large and nearly cancel, so they are taken in float32.
        with torch.autocast(x.device.type, enabled=False):
            return x, 2 * centres.float() @ x.mT - centres.float().square().sum(-1, keepdim=True)


def self_attention(dim: int) -> nn.Module:
    """S = S + SelfAttention(Norm(S)), then S = S + MLP(Norm(S))."""
    return nn.TransformerEncoderLayer(dim, 8, 4 * dim, 0.0, batch_first=True, norm_first=True)


def segments(ids: Tensor) -> Tensor:
    """Id maps (B, H, W) to the share of each 4x4 cell that each id from 1 on covers: (B, C, N)."""
    cells = F.pixel_unshuffle(ids[:, None], 4).flatten(2).long()  # (B, 16, N)
    shares = torch.zeros(len(ids), max(int(ids.max()), 1) + 1, cells.shape[2], device=ids.device)
    return shares.scatter_add_(1, cells, torch.full(cells.shape, 1 / 16, device=ids.device))[:, 1:]


def motion_loss(masks: Tensor, moving: Tensor, dice: float = 0.0) -> Tensor:
    """Eq. 1-2. Masks (B, K, N) sum to 1 over slots; moving segments (B, C, N) are 0 to 1, or all 0 if absent."""
    # L_seg(m, W) = -mean(m log W + (1 - m) log(1 - W)), for all pairs at once. It is kept in
    # float32 and off the ends of 0..1, where the logarithms are infinite.
    with torch.autocast(masks.device.type, enabled=False):
        masks = masks.float() * (1 - 2e-6) + 1e-6
        cost = -(moving @ masks.log().mT + (1 - moving) @ (1 - masks).log().mT) / masks.shape[-1]  # (B, C, K)
        if dice:  # not in the paper: 1 - 2 |m W| / (|m| + |W|) weighs a small object like a large one
            areas = moving.sum(-1)[:, :, None] + masks.sum(-1)[:, None]
            cost = cost + dice * (1 - 2 * moving @ masks.mT / (areas + 1))

    # Eq. 1: sigma = argmin sum_i L_seg(m_i, W_sigma(i)). Slots have no order, so each segment
    # takes the slot that suits it best, and no two take the same one. SciPy solves this on the
    # CPU; the whole batch goes there in one copy, with absent segments marked by a cost of -1.
    tables = torch.where(moving.any(-1, keepdim=True), cost.detach().nan_to_num(0.0), -1).cpu().numpy()
    matched = torch.zeros(cost.shape)  # (B, C, K): 1 where a segment has its slot
    for frame, table in enumerate(tables):
        (present,) = (table[:, 0] >= 0).nonzero()
        rows, slots = linear_sum_assignment(table[present])
        matched.numpy()[frame, present[rows], slots] = 1

    # Eq. 2: L_motion = sum_i L_seg(m_i, W_sigma(i)). Only matched slots are taught. The rest are
    # free to take what stands still.
    return (cost * matched.to(cost.device)).sum() / len(cost)


# ---- Slot decoders (Section 3.2): slots (B, K, D) and masks (B, K, h, w) to F (B, E, h, w) ------


class LinearDecoder(nn.Module):
    """Paint each slot where it attended. With `cnn`, two convolutions follow."""

    def __init__(self, dim: int, outputs: int, cnn: bool = False) -> None:
        super().__init__()
        # Eq. 4: F = CNN(Eq. 3). Without it, a 1x1 convolution only brings a slot to a token's width.
        layers = [nn.Conv2d(dim, dim, 5, padding=2), nn.ReLU(), nn.Conv2d(dim, outputs, 3, padding=1)]
        self.head = nn.Sequential(*layers) if cnn else nn.Conv2d(dim, outputs, 1)

    def forward(self, slots: Tensor, masks: Tensor) -> Tensor:
        # Eq. 3: F(x) = sum_i S_i W_i(x) / sum_i W_i(x). The softmax has made the divisor 1.
        return self.head(torch.einsum("bkd,bkhw->bdhw", slots, masks))


class Queries(nn.Module):
    """P: one learned vector for each position, with which it asks the slots what is there."""

    def __init__(self, dim: int, h: int, w: int) -> None:
        super().__init__()
        # Random waves: neighbours start out alike, which white noise would take long to learn.
        waves = torch.sin(coordinates(h, w) @ torch.randn(2, dim) * 2 + torch.rand(dim) * 6.28)
        self.table = nn.Parameter(waves.T.reshape(1, dim, h, w))

    def forward(self, masks: Tensor) -> Tensor:
        table = F.interpolate(self.table, masks.shape[2:], mode="bilinear")  # for other frame sizes
        return table.flatten(2).mT  # (1, N, D)


class TransformerDecoder(nn.Module):
    """Positions attend to each other, at a cost of N x N, and then to the slots."""

    def __init__(self, dim: int, outputs: int, h: int, w: int) -> None:
        super().__init__()
        self.queries = Queries(dim, h, w)
        self.layer = nn.TransformerDecoderLayer(dim, 4, 4 * dim, 0.0, batch_first=True, norm_first=True)
        self.head = nn.Linear(dim, outputs)

    def forward(self, slots: Tensor, masks: Tensor) -> Tensor:
        # Eq. 5: F = Transformer(P, S, S)
        x = self.layer(self.queries(masks).expand(len(slots), -1, -1), slots)  # (B, N, D)
        return self.head(x).mT.unflatten(2, masks.shape[2:])  # (B, E, h, w)


class PerceiverDecoder(nn.Module):
    """Algorithm 1. The slots attend to each other and the positions only read: K x K + N x K."""

    def __init__(self, dim: int, outputs: int, h: int, w: int) -> None:
        super().__init__()
        self.queries = Queries(dim, h, w)
        self.mix = self_attention(dim)
        self.query = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, dim, bias=False))
        self.key_value = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * dim, bias=False))
        self.head = nn.Linear(dim, outputs)

    def forward(self, slots: Tensor, masks: Tensor) -> Tensor:
        keys, values = self.key_value(self.mix(slots)).chunk(2, -1)  # (B, K, D) each
        queries = self.query(self.queries(masks)).expand(len(slots), -1, -1)  # (B, N, D)
        # F = CrossAttention(P, S, S) = softmax(q k^T / sqrt(D)) v. The masks lend only their
        # shape: to be drawn in the right place, a slot must itself know where its object is.
        x = F.scaled_dot_product_attention(queries[:, None], keys[:, None], values[:, None])[:, 0]
        return self.head(x).mT.unflatten(2, masks.shape[2:])  # (B, E, h, w)


# ---- Reconstruction spaces (Section 3.3) -------------------------------------------------------


def pixel_decoder(dim: int, outputs: int) -> nn.Sequential:
    """From F to RGB, flow or depth: six transposed convolutions, of which two double the size."""
    layers: list[nn.Module] = []
    for stride in (2, 1, 1, 2, 1):
        layers += [nn.ConvTranspose2d(dim, dim, 5, stride, 2, output_padding=stride - 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.ConvTranspose2d(dim, outputs, 3, padding=1))


class Quantizer(nn.Module):
    """A codebook of M tokens that rounds any vector to its nearest one (van den Oord et al. 2017)."""

    def __init__(self, tokens: int, dim: int) -> None:
        super().__init__()
        self.codebook = nn.Parameter(torch.randn(tokens, dim) * 0.3)

    def forward(self, z_e: Tensor) -> tuple[Tensor, Tensor]:
        """Vectors (B, E, h, w) give their tokens z_q (B, E, h, w) and the tokens' ids (B, h, w)."""
        # Eq. 6: k = argmin_j |z_e - e_j|. Of |z|^2 - 2 z.e + |e|^2, the first term cannot change k.
        with torch.no_grad(), torch.autocast(z_e.device.type, enabled=False):
            e = self.codebook
            ids = (e.square().sum(1) - 2 * z_e.movedim(1, -1).float() @ e.T).argmin(-1)
        return F.embedding(ids, self.codebook).movedim(-1, 1), ids

    def contrast(self) -> Tensor:
        """Eq. 9: |identity - softmax(codebook codebook^T)|. A token should resemble itself more than any other."""
        similarity = (self.codebook @ self.codebook.T).float().softmax(dim=1)  # (M, M)
        return F.mse_loss(similarity, torch.eye(len(similarity), device=similarity.device))


def pull_together(a: Tensor, b: Tensor) -> Tensor:
    """|sg[a] - b| + |sg[b] - a|, where sg stops the gradient: each side moves towards the other."""
    return F.mse_loss(b, a.detach()) + F.mse_loss(a, b.detach())


class VQVAE(nn.Module):
    """An autoencoder whose code is a map of tokens. That map is what the slots must redraw."""

    def __init__(self, channels: int, tokens: int, dim: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            conv(channels, dim, 4, stride=2), nn.ReLU(), conv(dim, dim, 4, stride=2),
            Residual(dim, dim, kernel=1), Residual(dim, dim, kernel=1), nn.Conv2d(dim, dim, 1),
        )  # fmt: skip
        self.quantizer = Quantizer(tokens, dim)
        self.decoder = nn.Sequential(
            Residual(dim, dim, kernel=1), Residual(dim, dim, kernel=1),
            nn.ConvTranspose2d(dim, dim, 4, 2, 1, bias=False), nn.BatchNorm2d(dim), nn.ReLU(),
            nn.ConvTranspose2d(dim, channels, 4, 2, 1),
        )  # fmt: skip

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """An image (B, channels, H, W) gives z_q, the tokens' ids, the image redrawn, and the loss."""
        z_e = self.encoder(image)  # (B, E, h, w)
        z_q, ids = self.quantizer(z_e)
        # Rounding has no gradient. This sum has the value of z_q and the gradient of z_e, so the
        # encoder learns as if nothing had been rounded: the straight-through estimator.
        redrawn = self.decoder(z_e + (z_q - z_e).detach())
        # Eq. 7: L_VQVAE = -log P(I | z_q) + |sg[z_e] - z_q| + |sg[z_q] - z_e|. The paper omits
        # the minus. For Gaussian noise, -log P is the squared error.
        return z_q, ids, redrawn, F.mse_loss(redrawn, image) + pull_together(z_e, z_q)


# ---- The model ---------------------------------------------------------------------------------


class Model(nn.Module):
    """MoTok. A batch holds "video" (B, T, 3, H, W) in 0..1, and for training what `needs` names."""

    temporal = True  # it trains on clips, and is scored on whole clips

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = c = config
        self.needs = sorted({"video", *SPACES[c.space]}) + ([] if c.motion == "none" else ["motion"])
        self.resnet = resnet(c.channels, c.blocks)
        self.conv_gru = ConvGRU(2 * c.channels, c.memory)
        self.project = nn.Linear(c.memory, c.dim)
        self.position = nn.Linear(2, c.dim)
        self.mlp = mlp(c.dim, c.dim)
        self.first_slots = nn.Parameter(torch.randn(c.slots, c.dim))  # S^0
        self.slot_attention = SlotAttention(c.dim)
        self.predictor = self_attention(c.dim)
        self.centroids = Centroids(c.dim) if c.centroids else None
        self.decoder: nn.Module
        if c.decoder in ("linear", "cnn"):
            self.decoder = LinearDecoder(c.dim, c.token_dim, cnn=c.decoder == "cnn")
        else:
            kind = PerceiverDecoder if c.decoder == "perceiver" else TransformerDecoder
            self.decoder = kind(c.dim, c.token_dim, c.height // 4, c.width // 4)
        channels = sum(CHANNELS[name] for name in SPACES[c.space])
        if c.space.startswith("vq"):
            self.vqvae = VQVAE(channels, c.tokens, c.token_dim)
        else:
            self.pixel_decoder = pixel_decoder(c.token_dim, channels)

    def track(self, video: Tensor, state: Any = None) -> tuple[Tensor, Tensor, Any]:
        """Frames give slots (B, T, K, D), masks (B, T, K, h, w), and the state to go on from.

        The state is all that is kept of the past, so a clip of any length can pass through one
        frame at a time, in constant memory. In evaluation the result is the same.
        """
        B, T = video.shape[:2]
        # Convolutions are fastest with the channels of a pixel side by side in memory.
        frames = (video.flatten(0, 1) * 2 - 1).contiguous(memory_format=torch.channels_last)
        encoded = self.resnet(frames).unflatten(0, (B, T))  # (B, T, 2 * channels, h, w)
        h, w = encoded.shape[-2:]
        grid = coordinates(h, w).to(video.device)  # (N, 2)
        blank = encoded.new_zeros(B, h, w, self.config.memory).movedim(-1, 1)
        memory, slots, centres = state or (blank, self.first_slots.expand(B, -1, -1), None)

        all_slots, all_masks = [], []
        for t, frame in enumerate(encoded.unbind(1)):
            memory = self.conv_gru(frame, memory)  # (B, memory, h, w)
            # Convolutions cannot tell two like objects apart. Their positions can.
            features = self.mlp(self.project(memory.flatten(2).mT).relu() + self.position(grid))  # (B, N, D)
            # The first slots know nothing of this clip, so they get a second look.
            for _ in range(2 if t == 0 and state is None else 1):
                # A slot starts from where it ended last, and so keeps its object.
                slots = F.layer_norm(self.predictor(slots), slots.shape[-1:])
                if self.centroids is None:
                    slots, masks = self.slot_attention(slots, features)  # (B, K, D), (B, K, N)
                else:
                    embedded, pull = self.centroids(features, grid, centres, slots.shape[1])
                    slots, masks = self.slot_attention(slots, features, pull)
                    # Detached: gradients through a chain of these means make training erratic.
                    centres = F.normalize(masks.detach() + 1e-8, p=1, dim=2) @ embedded  # (B, K, 16)
            all_slots.append(slots)
            all_masks.append(masks.unflatten(2, (h, w)))
        return torch.stack(all_slots, 1), torch.stack(all_masks, 1), (memory, slots, centres)

    def forward(self, batch: dict[str, Tensor], state: Any = None) -> dict[str, Any]:
        """Slots, masks and state; with the space's target, also losses, tokens and reconstruction."""
        c = self.config
        slots, masks, state = self.track(batch["video"], state)
        out = {"slots": slots, "masks": masks, "state": state}
        if any(name not in batch for name in SPACES[c.space]):
            return out  # finding objects takes frames alone, whatever the model was taught to redraw

        # From here on frames are independent: B and T become one axis.
        scaled = {"video": lambda x: x * 2 - 1, "flow": lambda x: x, "depth": torch.log1p}
        target = torch.cat([scaled[name](batch[name]) for name in SPACES[c.space]], 2).flatten(0, 1)
        target = target.contiguous(memory_format=torch.channels_last)  # (BT, channels, H, W)
        decoded = self.decoder(slots.flatten(0, 1), masks.flatten(0, 1))  # F: (BT, E, h, w)

        losses = {}
        if c.space.startswith("vq"):
            z_q, ids, redrawn, losses["vqvae"] = self.vqvae(target)
            # Eq. 8: L_VQ = L_VQVAE + |sg[F] - z_q| + |sg[z_q] - F|. The slots learn to draw the
            # tokens, and the tokens move to what slots can draw. That is how motion guides them.
            losses["redraw"] = pull_together(decoded, z_q)
            losses["contrast"] = self.vqvae.quantizer.contrast()
            out["tokens"] = ids.unflatten(0, masks.shape[:2])  # (B, T, h, w)
        else:
            redrawn = self.pixel_decoder(decoded)
            losses["redraw"] = F.mse_loss(redrawn, target)
        out["reconstruction"] = redrawn.unflatten(0, masks.shape[:2])  # (B, T, channels, H, W)

        if "motion" in batch:  # (B, T, H, W) ids; 0 is where nothing is known to move
            moving = segments(batch["motion"].flatten(0, 1))  # (BT, C, N)
            losses["motion"] = motion_loss(masks.flatten(0, 1).flatten(2), moving, c.dice)

        # Eq. 10: L = lambda L_motion + L_recon + lambda_c L_contrastive
        weights = {"motion": c.motion_weight, "contrast": c.contrast_weight}
        loss = sum(weights.get(name, 1.0) * term for name, term in losses.items())
        return out | {"loss": loss, "losses": losses}


if __name__ == "__main__":
    model = Model(preset("quick", "toy"))
    out = model({"video": torch.rand(2, 3, 3, 64, 64), "motion": torch.randint(4, (2, 3, 64, 64))})
    out["loss"].backward()
    for name in ("slots", "masks", "tokens", "reconstruction"):
        print(name, tuple(out[name].shape))
    print({name: round(term.item(), 4) for name, term in out["losses"].items()})
