"""MoTok: Object Discovery from Motion-Guided Tokens (Bao et al., CVPR 2023, arXiv 2303.15555).

A few vectors, the slots, compete for the positions of each frame and are handed on to the next
frame. Two things push each slot onto one object. Together the slots must redraw the frame, not
as pixels but as a map of learned tokens. And wherever something moves, one slot's attention must
match its outline. What is learned on moving things carries over to things that stand still.

    frames -> ResNet -> ConvGRU -> slot attention -> slots -> slot decoder -> decoded
       |                                 |                                      |  Eq. 8
       |                          attention masks <- Eq. 1-2 -> motion masks    |
       +----> VQ-VAE encoder -> nearest token (Eq. 6) -> z_q <------------------+
                                                          +-> VQ-VAE decoder -> frames (Eq. 7)

For the idea, read SlotAttention, motion_loss and Model. The additions that make a short run work
have a section of their own, and the file ends with a list of where it departs from the paper.

Shapes: B clips, T frames, H x W pixels, h x w = N positions (a quarter of each side), K slots,
D numbers in a slot, M tokens of E numbers, C motion segments. Formulas write S for the slots and
A for their attention masks, which the paper calls W; its map F is `decoded`.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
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
    motion: Literal["flow", "parallax", "salient", "files", "gt", "all", "none"] = "flow"  # its masks; see motion.py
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
    # More options that the paper lacks:
    locality: float = 1.0  # with --centroids: how much nearness counts at first; more for small objects
    cluster_weight: float = 0.0  # with --centroids: weight of a loss that makes each motion mask one cluster
    forget: bool = False  # clear the ConvGRU's memory after each frame; goes with --frames 1
    context: int = 0  # the encoder also looks at this many coarser grids; see Context
    background: bool = False  # slot 0 takes the ground, and no other does; see Background
    tidy: bool = False  # with --centroids and --background: after training, free the slots that double another
    refine: int = 0  # after training, fit masks to the frame's edges, at this short side
    weight_decay: float = 0.0  # with muon: how fast its matrices shrink, against their rate

    def __post_init__(self) -> None:
        if self.height % 4 or self.width % 4 or self.dim % 8:
            raise ValueError("--height and --width must be multiples of 4, and --dim of 8")
        if self.motion == "none" or self.slots == 1:  # then nothing teaches what an object is
            self.background = False


def preset(name: str, data: str) -> Config:
    """`paper` is Appendix D, with 500 epochs as steps. `quick` takes minutes on a CPU, `gpu` an hour.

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
    if name == "gpu":
        gpu = replace(
            preset("quick", data), channels=32, blocks=2, memory=64, dim=64, token_dim=32, context=2,
            steps=30_000, lr=1e-3, warmup=500,
        )  # fmt: skip
        if data in ("tri_pd", "kitti", "folder", "davis"):  # twice the rows and columns, in smaller batches
            return replace(gpu, height=2 * gpu.height, width=2 * gpu.width, frames=3, batch_size=4)
        return replace(gpu, batch_size=48 // gpu.frames)
    if data.startswith("movi"):  # many small objects, which need the full size
        return replace(
            quick, slots=slots, height=128, width=128, motion="parallax", refine=128, tidy=True,
            background=True, context=2, locality=4.0, cluster_weight=1.2, dice=0.3,
            # Eight frames of eight clips teach more than pairs of frames from four.
            frames=1, forget=True, memory=16, steps=1800, lr=2e-3, weight_decay=0.05,
        )  # fmt: skip
    footage = replace(quick, slots=6, height=96, width=160, frames=3, batch_size=3, steps=1000, motion="salient")
    return {
        "tri_pd": replace(quick, slots=16, height=96, width=192, batch_size=4, motion="files"),
        "kitti": replace(quick, slots=16, height=64, width=216, batch_size=4),
        "folder": footage,
        "davis": footage,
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


def coordinates(h: int, w: int, device: torch.device | None = None) -> Tensor:
    """The (y, x) of every position, from -1 to 1: (N, 2)."""
    rows, columns = torch.linspace(-1, 1, h, device=device), torch.linspace(-1, 1, w, device=device)
    return torch.cartesian_prod(rows, columns)


def for_convolutions(x: Tensor) -> Tensor:
    """They are fastest with a pixel's channels side by side in memory, but on Apple's GPUs that breaks BatchNorm."""
    return x.contiguous(memory_format=torch.contiguous_format if x.is_mps else torch.channels_last)


class Residual(nn.Module):
    """ResNet's basic block. The VQ-VAE's has a second kernel of 1."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> None:
        super().__init__()
        self.body = nn.Sequential(conv(inputs, outputs, 3, stride), nn.ReLU(), conv(outputs, outputs, kernel))
        self.skip = nn.Identity() if (inputs, stride) == (outputs, 1) else conv(inputs, outputs, 1)
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        # Thinned by hand: with under 8 channels, a strided 1x1 convolution crashes PyTorch on some CPUs.
        thinned = x[:, :, :: self.stride, :: self.stride]
        return F.relu(self.skip(thinned) + self.body(x))


def resnet(channels: int, blocks: int) -> nn.Sequential:
    """The frame's first features. Only the stem and the first block stride: masks need a fine grid."""
    layers = nn.Sequential(conv(3, channels, 7, stride=2), nn.ReLU(), Residual(channels, channels, stride=2))
    widths = [channels] * (2 * blocks) + [2 * channels] * (2 * blocks)  # two narrow stages, then two wide ones
    for inputs, outputs in pairwise(widths):
        layers.append(Residual(inputs, outputs))
    return layers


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
        """The ResNet's features of this frame, and the memory of those before, give the next memory."""
        gates = self.gates(torch.cat([x, memory], 1)).sigmoid()
        reset, update = gates.chunk(2, 1)  # how much of the memory to consult, and how much to replace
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
        masks = logits.float().softmax(dim=1)  # A

        # S = A v, as a mean: a slot that holds the sky is no louder than one with a cup.
        weights = F.normalize(masks + 1e-8, p=1, dim=2)  # each slot's now sum to 1
        read = weights @ values  # (B, K, D)
        rows = self.gru(read.flatten(0, 1).to(slots.dtype), slots.flatten(0, 1))  # a row for each slot
        slots = rows.view_as(slots)
        return slots.float() + self.mlp(slots), masks


def self_attention(dim: int) -> nn.Module:
    """S = S + SelfAttention(Norm(S)), then S = S + MLP(Norm(S))."""
    return nn.TransformerEncoderLayer(dim, 8, 4 * dim, 0.0, batch_first=True, norm_first=True)


# ---- The motion loss (Section 3.1) -------------------------------------------------------------


def segments(ids: Tensor, count: int | None = None, cell: int = 4) -> Tensor:
    """Id maps (B, H, W) to the share of each square cell that each of the ids 1 to `count` covers: (B, C, N)."""
    if count is None:  # to read this makes the host wait for a GPU, so the model gives a count
        count = max(int(ids.max()), 1)
    cells = F.pixel_unshuffle(ids[:, None], cell)  # (B, cell * cell, h, w): the ids in each cell
    cells = cells.flatten(2).long()  # (B, cell * cell, N)
    cells = cells.masked_fill(cells > count, 0)

    # Each pixel adds its part of the cell to the row of its id.
    B, _, N = cells.shape
    parts = torch.full(cells.shape, 1 / cell**2, device=ids.device)
    shares = torch.zeros(B, 1 + count, N, device=ids.device)
    shares.scatter_add_(1, cells, parts)
    return shares[:, 1:]  # id 0 is not a segment


@torch.compiler.disable  # SciPy does this on the CPU; it is the one place where a step waits for the device
def match(cost: Tensor, present: Tensor) -> Tensor:
    """The Hungarian method. From costs (B, C, K): 1 where a `present` segment (B, C) gets a slot, else 0."""
    cost_or_absent = torch.where(present[..., None], cost.detach().nan_to_num(0.0), -1)
    tables = cost_or_absent.cpu().numpy()  # the whole batch in one copy
    matched = torch.zeros(cost.shape).numpy()
    for frame, table in enumerate(tables):
        (rows,) = (table[:, 0] >= 0).nonzero()  # no true cost is negative
        chosen, slots = linear_sum_assignment(table[rows])
        matched[frame, rows[chosen], slots] = 1
    return torch.from_numpy(matched).to(cost.device)


def motion_loss(masks: Tensor, moving: Tensor, dice: float = 0.0) -> Tensor:
    """Eq. 1-2. Masks (B, K, N) sum to 1 over slots; moving segments (B, C, N) are 0 to 1, or all 0 if absent."""
    # L_seg(m, A) = -mean(m log A + (1 - m) log(1 - A)), for all pairs at once. It is kept in
    # float32 and off the ends of 0..1, where the logarithms are infinite.
    with torch.autocast(masks.device.type, enabled=False):
        masks = masks.float() * (1 - 2e-6) + 1e-6
        inside = moving @ masks.log().mT  # (B, C, K): does the slot cover the segment?
        outside = (1 - moving) @ (1 - masks).log().mT  # and nothing else?
        cost = -(inside + outside) / masks.shape[-1]
        if dice:  # not in the paper: 1 - 2 |m A| / (|m| + |A|) weighs a small object like a large one
            overlaps = moving @ masks.mT
            areas = moving.sum(-1)[:, :, None] + masks.sum(-1)[:, None]
            cost = cost + dice * (1 - 2 * overlaps / (areas + 1))

    # Eq. 1: sigma = argmin sum_i L_seg(m_i, A_sigma(i)). Slots have no order, so each segment
    # takes the slot that suits it best, and no two take the same one.
    matched = match(cost, present=moving.sum(-1) > 0)  # (B, C, K)

    # Eq. 2: L_motion = sum_i L_seg(m_i, A_sigma(i)). Only matched slots are taught. The rest are
    # free to take what stands still.
    return (cost * matched).sum() / len(cost)


# ---- Slot decoders (Section 3.2): slots (B, K, D) and masks (B, K, h, w) to a map (B, E, h, w) --


class LinearDecoder(nn.Module):
    """Paint each slot where it attended. With `cnn`, two convolutions follow."""

    def __init__(self, dim: int, outputs: int, cnn: bool = False) -> None:
        super().__init__()
        # Eq. 4: decoded = CNN(Eq. 3). Without it, a 1x1 convolution only brings a slot to a token's width.
        layers = [nn.Conv2d(dim, dim, 5, padding=2), nn.ReLU(), nn.Conv2d(dim, outputs, 3, padding=1)]
        self.head = nn.Sequential(*layers) if cnn else nn.Conv2d(dim, outputs, 1)

    def forward(self, slots: Tensor, masks: Tensor) -> Tensor:
        # Eq. 3: decoded(x) = sum_i S_i A_i(x) / sum_i A_i(x). The softmax has made the divisor 1.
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
        # Eq. 5: decoded = Transformer(P, S, S)
        queries = self.queries(masks).expand(len(slots), -1, -1)
        x = self.layer(queries, slots)  # (B, N, D)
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
        # decoded = CrossAttention(P, S, S) = softmax(q k^T / sqrt(D)) v. The masks lend only their
        # shape: to be drawn in the right place, a slot must itself know where its object is.
        x = F.scaled_dot_product_attention(queries[:, None], keys[:, None], values[:, None])[:, 0]
        return self.head(x).mT.unflatten(2, masks.shape[2:])  # (B, E, h, w)


# ---- Reconstruction spaces (Section 3.3) -------------------------------------------------------


def pixel_decoder(dim: int, outputs: int) -> nn.Sequential:
    """From the decoded map to RGB, flow or depth: six transposed convolutions, of which two double the size."""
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
            z, e = z_e.movedim(1, -1).float(), self.codebook  # (B, h, w, E), (M, E)
            distances = e.square().sum(1) - 2 * z @ e.T  # (B, h, w, M)
            ids = distances.argmin(-1)
        z_q = F.embedding(ids, self.codebook)
        return z_q.movedim(-1, 1), ids

    @staticmethod
    def straight_through(z_e: Tensor, z_q: Tensor) -> Tensor:
        """What to pass on to a decoder. Rounding has no gradient, so through z_q an encoder would learn
        nothing. This sum has the value of z_q and the gradient of z_e, as if nothing had been rounded."""
        return z_e + (z_q - z_e).detach()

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
        redrawn = self.decoder(self.quantizer.straight_through(z_e, z_q))
        # Eq. 7: L_VQVAE = -log P(I | z_q) + |sg[z_e] - z_q| + |sg[z_q] - z_e|. The paper omits
        # the minus. For Gaussian noise, -log P is the squared error.
        return z_q, ids, redrawn, F.mse_loss(redrawn, image) + pull_together(z_e, z_q)


# ---- Additions: none of this is in the paper, and `--preset paper` uses none of it -------------


FAR = 100.0  # a centre with this in every number attracts nothing


class Centroids(nn.Module):
    """A head start for short runs, from k-means.

    Slot attention must first learn how to cluster and how to track. Here each position also gets a
    small embedding, and a slot is drawn to the positions near the mean of those it held last. That
    clusters and tracks from the first step on, so only the embedding is left to learn.
    """

    def __init__(self, dim: int, locality: float = 1.0) -> None:
        super().__init__()
        self.embed = nn.Linear(dim, 16)
        self.place = nn.Parameter(torch.eye(2, 16) * locality)  # near positions start out with near embeddings

    def embedding(self, features: Tensor, grid: Tensor) -> Tensor:
        return (self.embed(features) + grid @ self.place).float()

    def loss(self, x: Tensor, moving: Tensor, foreground: Tensor) -> Tensor:
        """Make each segment (B, C, N) one tight cluster, so that a second seed inside it has nothing to split off."""
        with torch.autocast(x.device.type, enabled=False):
            centres = F.normalize(moving.square(), p=1, dim=2) @ x  # (B, C, 16)
            distances = centres.square().sum(-1, keepdim=True) - 2 * centres @ x.mT + x.square().sum(-1)[:, None]
            near = foreground * (-distances.clamp(min=0) / 2).exp()  # (B, C, N): the mask that its centre would make
            overlaps = 2 * (near * moving).sum(-1) / (near.square().sum(-1) + moving.square().sum(-1) + 1e-3)
        present = moving.sum(-1) > 0
        return ((1 - overlaps) * present).sum() / len(x)

    def forward(
        self, features: Tensor, grid: Tensor, centres: Tensor | None, slots: int, among: Tensor | float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """The positions' embeddings (B, N, 16), and each slot's pull on them (B, K, N)."""
        x = self.embedding(features, grid)
        if centres is None:
            centres = self.seeds(x, slots, among)
        # -|x - centre|^2, less the term |x|^2, which is the same for all slots. The two
        # terms left are large and nearly cancel, so they are taken in float32.
        with torch.autocast(x.device.type, enabled=False):
            centres = centres.float()
            return x, 2 * centres @ x.mT - centres.square().sum(-1, keepdim=True)

    def tidy(self, x: Tensor, centres: Tensor, foreground: Tensor) -> Tensor:
        """Over a long clip, spare slots creep into objects and split them, and a new object finds none
        free. So before each read, slots with nothing of their own step aside, and one may start anew."""
        # A round of k-means lets the centres catch up with things that move fast.
        weights = with_background(foreground, -torch.cdist(centres, x).square()).square()  # (B, K, N)
        areas = weights.sum(-1, keepdim=True)
        centres = weights @ x / (areas + 1e-8)

        # Of two slots in one cluster, the smaller steps aside: far from every position.
        is_twin = (torch.cdist(centres, centres[:, 1:]) < 1.2) & (areas < areas[:, 1:].mT)
        idle = is_twin.any(-1) | (areas[..., 0] < 0.05)  # (B, K)
        idle[:, 0] = False  # the background
        centres = centres.masked_fill(idle[..., None], FAR)

        # An idle slot starts on the position that is surely an object, yet farthest from any centre.
        gaps = torch.cdist(centres[:, 1:], x).amin(1).square().clamp(max=10)  # (B, N)
        gap, pick = (gaps * foreground[:, 0] ** 8).max(1)
        starts = idle & (idle.cumsum(1) == 1) & (gap[:, None] > 3.5)
        return torch.where(starts[..., None], x[torch.arange(len(x)), pick][:, None], centres)

    def seeds(self, x: Tensor, slots: int, among: Tensor | float) -> Tensor:
        """The first centres (B, K, 16): the most ordinary position, then always the farthest from those taken."""
        clips, points, picks = torch.arange(len(x), device=x.device), x.detach(), []
        pick = (points - points.mean(1, keepdim=True)).square().sum(-1).argmin(1)  # (B,)
        gap = torch.full_like(points[..., 0], torch.inf)  # (B, N): how far the nearest seed is
        for _ in range(slots):
            picks.append(pick)
            distances = (points - points[clips, pick][:, None]).square().sum(-1)
            gap = gap.minimum(distances)
            pick = (gap * among).argmax(1)  # `among` (B, N) can rule positions out
        return x[clips[:, None], torch.stack(picks, 1)]


class Context(nn.Module):
    """A small ResNet sees too little to tell where a large object ends. This looks again on coarser
    grids, where a block costs a quarter as much and reaches twice as far, and adds what it finds."""

    def __init__(self, channels: int, width: int, depth: int) -> None:
        super().__init__()
        self.down = Residual(channels, width, stride=2)
        self.coarser = Context(width, width, depth - 1) if depth > 1 else nn.Identity()
        self.up = conv(width, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        coarse = self.coarser(self.down(x))
        return F.relu(x + F.interpolate(self.up(coarse), x.shape[2:], mode="bilinear"))


class Background(nn.Module):
    """Keeps slot 0 for the ground, which spare slots would otherwise cut up among them.

    Each position learns to predict whether a motion mask covers it. Those masks miss many objects,
    so even a true object may score low. But the ground scores far lower, and that is enough.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.score = nn.Linear(dim, 1)
        self.typical = nn.Buffer(torch.ones(()))  # the running mean of the scores under the motion masks

    def loss(self, features: Tensor, moving: Tensor) -> Tensor:
        """For features (B, N, D) and segments (B, C, N)."""
        logits, covered = self.score(features)[..., 0].float(), moving.sum(1)  # (B, N) each
        if self.training:
            known = (logits.detach().sigmoid() * covered).sum() / (covered.sum() + 1e-3)
            self.typical.lerp_(known, 0.02 * (covered.sum() > 0))
        # What is covered is surely an object. What is not may be one that was missed, so it counts half.
        return F.binary_cross_entropy_with_logits(logits, covered, pos_weight=logits.new_full([], 2.0))

    def forward(self, features: Tensor) -> Tensor:
        """How much of each position is not ground: (B, 1, N), 0 to 1."""
        logits = self.score(features).mT.float()
        if not self.training:  # move the line to a third of what a known object scores, however low that is
            logits = logits - (self.typical / 3).logit(eps=1e-4)
        return logits.sigmoid()


def with_background(foreground: Tensor, logits: Tensor) -> Tensor:
    """Masks (B, K, N) in which slot 0 has the ground, and the others compete for the foreground (B, 1, N)."""
    shares = logits[:, 1:].softmax(dim=1)
    return torch.cat([1 - foreground, foreground * shares], dim=1)


# ---- The model ---------------------------------------------------------------------------------


class Model(nn.Module):
    """MoTok. A batch holds "video" (B, T, 3, H, W) in 0..1, and for training what `needs` names."""

    temporal = True  # it trains on clips, and is scored on whole clips

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = c = config
        self.needs = sorted({"video", *SPACES[c.space]}) + ([] if c.motion == "none" else ["motion"])
        self.most_segments = max(32, c.slots + 8)  # in one frame; a fixed number spares a wait for the GPU
        self.resnet = resnet(c.channels, c.blocks)
        if c.context:
            self.resnet.insert(len(self.resnet) - 1, Context(2 * c.channels, 4 * c.channels, c.context))
        self.conv_gru = ConvGRU(2 * c.channels, c.memory)
        self.project = nn.Linear(c.memory, c.dim)
        self.position = nn.Linear(2, c.dim)
        self.mlp = mlp(c.dim, c.dim)
        self.first_slots = nn.Parameter(torch.randn(c.slots, c.dim))  # S^0
        self.slot_attention = SlotAttention(c.dim)
        self.predictor = self_attention(c.dim)
        self.centroids = Centroids(c.dim, c.locality) if c.centroids else None

        self.decoder: nn.Module
        if c.decoder in ("linear", "cnn"):
            self.decoder = LinearDecoder(c.dim, c.token_dim, cnn=c.decoder == "cnn")
        elif c.decoder == "transformer":
            self.decoder = TransformerDecoder(c.dim, c.token_dim, c.height // 4, c.width // 4)
        elif c.decoder == "perceiver":
            self.decoder = PerceiverDecoder(c.dim, c.token_dim, c.height // 4, c.width // 4)
        else:
            raise ValueError(f"--decoder {c.decoder} is not built anywhere; add it to Model.__init__")
        channels = sum(CHANNELS[name] for name in SPACES[c.space])
        if c.space.startswith("vq"):
            self.vqvae = VQVAE(channels, c.tokens, c.token_dim)
        else:
            self.pixel_decoder = pixel_decoder(c.token_dim, channels)
        self.background = Background(c.dim) if c.background else None

    def track(self, video: Tensor, state: Any = None, seen: list[Tensor] | None = None) -> tuple[Tensor, Tensor, Any]:
        """Frames give slots (B, T, K, D), masks (B, T, K, h, w), and the state to go on from.

        The state is all that is kept of the past, so a clip of any length can pass through one
        frame at a time, in constant memory. In evaluation the result is the same. The list `seen`,
        if there is one, gets each frame's features.
        """
        B, T = video.shape[:2]
        frames = for_convolutions(video.flatten(0, 1) * 2 - 1)  # (BT, 3, H, W), -1 to 1
        encoded = self.resnet(frames).unflatten(0, (B, T))  # (B, T, 2 * channels, h, w)
        h, w = encoded.shape[-2:]
        grid = coordinates(h, w, video.device)  # (N, 2)
        blank = for_convolutions(encoded.new_zeros(B, self.config.memory, h, w))
        memory, slots, centres = state or (blank, self.first_slots.expand(B, -1, -1), None)

        all_slots, all_masks = [], []
        for t, frame in enumerate(encoded.unbind(1)):
            memory = self.conv_gru(frame, blank if self.config.forget else memory)  # (B, memory, h, w)
            features = self.project(memory.flatten(2).mT).relu()  # (B, N, D)
            # Convolutions cannot tell two like objects apart. Their positions can.
            features = self.mlp(features + self.position(grid))
            if seen is not None:
                seen.append(features)

            # The first slots know nothing of this clip, so they get a second look.
            for _ in range(2 if t == 0 and state is None else 1):
                # A slot starts from where it ended last, and so keeps its object.
                slots = F.layer_norm(self.predictor(slots), slots.shape[-1:])
                slots, masks, centres = self.read(slots, features, grid, centres)  # (B, K, D), (B, K, N)
            all_slots.append(slots)
            all_masks.append(masks.unflatten(2, (h, w)))
        return torch.stack(all_slots, 1), torch.stack(all_masks, 1), (memory, slots, centres)

    def read(self, slots: Tensor, features: Tensor, grid: Tensor, centres: Any) -> tuple[Tensor, Tensor, Any]:
        """Slot attention. In the paper that is all; the rest is for --centroids and --background."""
        if self.centroids is None and self.background is None:
            slots, masks = self.slot_attention(slots, features)
            return slots, masks, None

        B, K, _ = slots.shape
        tidying = self.config.tidy and self.background is not None and not self.training
        foreground = features.new_ones(B, 1, len(grid)) if self.background is None else self.background(features)
        bias = features.new_zeros(B, K, len(grid))
        if self.centroids is not None:
            sure = foreground[:, 0].detach() ** 8  # seeds go where an object surely is
            if tidying and centres is not None:
                centres = self.centroids.tidy(self.centroids.embedding(features, grid), centres, foreground)
            embedded, bias = self.centroids(features, grid, centres, K, among=sure)
        if self.background is not None:
            bias = with_background(foreground.detach(), bias).clamp(min=1e-20).log()

        slots, masks = self.slot_attention(slots, features, bias)

        if self.background is not None:  # the slots say whose a position is, but not whether it is ground
            masks = with_background(foreground, masks.clamp(min=1e-20).log())
        if self.centroids is not None:
            # Each centre moves to the mean of what its slot now holds. The masks are detached, since
            # gradients through a chain of these means make training erratic.
            weights = F.normalize(masks.detach() ** (2 if tidying else 1) + 1e-8, p=1, dim=2)
            centres = weights @ embedded  # (B, K, 16)
            if tidying:  # an idle slot stays aside
                centres = centres.masked_fill(masks.sum(-1, keepdim=True) < 1e-4, FAR)
        return slots, masks, centres

    def forward(self, batch: dict[str, Tensor], state: Any = None) -> dict[str, Any]:
        """Slots, masks and state; with the space's target, also losses, tokens and reconstruction."""
        c = self.config
        seen: list[Tensor] = []
        slots, masks, state = self.track(batch["video"], state, seen)
        out = {"slots": slots, "masks": masks, "state": state}

        # From here on frames are independent: B and T become one axis.
        B, T = slots.shape[:2]
        slots, masks = slots.flatten(0, 1), masks.flatten(0, 1)  # (BT, K, D), (BT, K, h, w)
        if any(name not in batch for name in SPACES[c.space]):
            return out  # finding objects takes frames alone, whatever the model was taught to redraw

        scaled = {"video": lambda x: x * 2 - 1, "flow": lambda x: x, "depth": torch.log1p}
        parts = [scaled[name](batch[name]) for name in SPACES[c.space]]
        target = for_convolutions(torch.cat(parts, 2).flatten(0, 1))  # (BT, channels, H, W)
        decoded = self.decoder(slots, masks)  # (BT, E, h, w)

        losses = {}  # a term that you add here is added to the loss, and logged, under its name
        if c.space.startswith("vq"):
            z_q, ids, redrawn, losses["vqvae"] = self.vqvae(target)
            # Eq. 8: L_VQ = L_VQVAE + |sg[decoded] - z_q| + |sg[z_q] - decoded|. The slots learn to draw
            # the tokens, and the tokens move to what slots can draw. That is how motion guides them.
            losses["redraw"] = pull_together(decoded, z_q)
            losses["contrast"] = self.vqvae.quantizer.contrast()
            out["tokens"] = ids.unflatten(0, (B, T))  # (B, T, h, w)
        else:
            redrawn = self.pixel_decoder(decoded)
            losses["redraw"] = F.mse_loss(redrawn, target)
        out["reconstruction"] = redrawn.unflatten(0, (B, T))  # (B, T, channels, H, W)

        if "motion" in batch:  # (B, T, H, W) ids; 0 is where nothing is known to move
            moving = segments(batch["motion"].flatten(0, 1), count=self.most_segments)  # (BT, C, N)
            first = int(c.background)  # slot 0 is then not for objects
            losses["motion"] = motion_loss(masks.flatten(2)[:, first:], moving, c.dice)
            losses |= self.added_losses(torch.stack(seen, 1).flatten(0, 1), masks, moving)

        # Eq. 10: L = lambda L_motion + L_recon + lambda_c L_contrastive
        weights = {"motion": c.motion_weight, "contrast": c.contrast_weight}
        weights |= {"background": c.motion_weight, "clusters": c.cluster_weight}
        loss = sum(weights.get(name, 1.0) * term for name, term in losses.items())
        return out | {"loss": loss, "losses": losses}

    def added_losses(self, features: Tensor, masks: Tensor, moving: Tensor) -> dict[str, Tensor]:
        """What the additions learn from the motion masks. Under `paper`, nothing."""
        losses, foreground = {}, features.new_ones([])
        if self.background is not None:
            losses["background"] = self.background.loss(features, moving)
            foreground = 1 - masks[:, :1].flatten(2)
        if self.centroids is not None and self.config.cluster_weight:
            grid = coordinates(masks.shape[2], masks.shape[3], masks.device)
            losses["clusters"] = self.centroids.loss(self.centroids.embedding(features, grid), moving, foreground)
        return losses


# ---- Departures from the paper -----------------------------------------------------------------
# Where the authors' code adds to the paper or differs from it, this file follows the code in these:
#   - A position code, a LayerNorm and an MLP stand between the ConvGRU and the slots.
#   - A slot takes in what it read through a GRU cell and an MLP. The first frame is read twice.
#   - The norms of Eq. 7-9 are mean squares, and the cross-entropy of Eq. 2 is a mean over positions.
#   - The perceiver's cross-attention has one head. The VQ-VAE has two residual blocks a side.
# It follows the paper, against that code, in these:
#   - The ResNet's widths, the one-layer ConvGRU and perceiver, and the learned first slots.
#   - Eq. 1-2 match each frame alone and sum over its real masks. Frames are then averaged; the
#     code averages masks and sums clips, so that its loss grows with the batch.
# It departs from both in these:
#   - `--motion flow` finds the motion masks by geometry, not with a trained detector. They are
#     averaged down to the grid, not sampled, so that small objects survive.
#   - The slots attend to each other before every read, in a stock pre-norm layer; the code does
#     so only between frames.
#   - LayerNorm acts on each position alone and the decoder's queries are resized, so that one set of
#     weights serves any frame size. The queries have no dropout, and the VQ-VAE no final tanh.
#   - At the start the queries are smooth, the ConvGRU's memory is short, and the tokens' scale is
#     0.3, against 0.8 for the encoder's output. In evaluation, BatchNorm uses its running statistics.
#   - The VQ-VAE's encoder ends in one more 1x1 convolution, and its blocks have their ReLU last.
#   - Eq. 2 is weaker than the code's: on TRI-PD that is 8/C (true masks) or 40/C (estimated) times ours.
#   - A frame teaches the motion masks with ids up to 32, or up to 8 more than there are slots.
#   - `quick` and `gpu`, but not `paper`, weigh motion by 8 and turn on what Config marks as not in the
#     paper. They also mirror clips, use the Muon optimiser, and on MOVi take masks from parallax too.

if __name__ == "__main__":
    model = Model(preset("quick", "toy"))
    out = model({"video": torch.rand(2, 3, 3, 64, 64), "motion": torch.randint(4, (2, 3, 64, 64))})
    out["loss"].backward()
    for name in ("slots", "masks", "tokens", "reconstruction"):
        print(name, tuple(out[name].shape))
    print({name: round(term.item(), 4) for name, term in out["losses"].items()})
