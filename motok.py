"""MoTok: Object Discovery from Motion-Guided Tokens (Bao et al., CVPR 2023, arXiv 2303.15555).

The idea. A slot is a vector that learns to describe one object. The slots compete for the positions
of each frame, and are then handed on to the next frame. Two losses push each slot onto one object:

  1. The motion loss. Where an object moves, optical flow gives its outline, a motion segment. The mask
     of one slot must match that segment. What the model learns there also works on objects at rest.
  2. The reconstruction loss. Together, the slots must reconstruct the frame, as tokens and not as pixels.
     A token is one of a few learned vectors. An autoencoder, the VQ-VAE, rounds each patch to a token.

    frames -> ResNet -> ConvGRU -> slot attention -> slots -> slot decoder -> decoded
       |                                 |                                      |  Eq. 8
       |                               masks <- Eq. 1-2 -> motion segments      |
       +----> VQ-VAE encoder -> nearest token (Eq. 6) -> z_q <------------------+
                                                          +-> VQ-VAE decoder -> frames (Eq. 7)

The file starts with the ideas: slots, the motion loss and tokens. The decoders and the encoder follow, and
the class MoTok joins them all. `--model motok` builds that class, so your edits show in the next run.
On MOVi-E the paper trains for a day on four GPUs. Lines marked "Ours" help a run of minutes. They add
no layer to the paper's model with tokens, and they are off under `--preset paper`.

Shapes: B clips, T frames, H x W pixels, h x w = N positions (one for each 4x4 patch), K slots of
dimension D, M tokens of dimension E, C motion segments. In formulas, m is a segment, S the slots and
A their masks. The paper writes W for A, and F for `decoded`.

In four points we follow the authors' code, and not the paper: each |a - b| of Eq. 7-9 is a mean square,
a GRU updates each slot, the slots attend to each other between frames, and they read the first frame
more than once. The end of the file lists the smaller departures.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

# ---- Slots (Section 3.1) -----------------------------------------------------------------------


def compete(logits: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Divide N positions between K slots. A logit says how well a slot fits a position.

    Logits (B, K, N) and values (B, N, D) give masks (B, K, N), and what each slot reads (B, K, D).
    """
    # A Transformer would take this softmax over positions, and every slot could then look at
    # the same object. Over slots, each position has one unit of attention to give away, so
    # what one slot wins the others lose. This competition is what separates objects.
    masks = logits.softmax(dim=1)  # A

    # read_k = sum_n A_kn v_n / sum_n A_kn. This is a mean and not a sum, so that a slot on the large sky
    # and a slot on a small cup read vectors of the same scale.
    weights = masks + 1e-8
    weights = weights / weights.sum(dim=2, keepdim=True)
    return masks, weights @ values


class SlotAttention(nn.Module):
    """One round of slot attention (Locatello et al. 2020). We say that the slots read the frame."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.query = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, dim, bias=False))
        self.key_value = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * dim, bias=False))
        self.gru = nn.GRUCell(dim, dim)
        self.mlp = mlp(dim, 2 * dim)

    def forward(self, slots: Tensor, features: Tensor, bias: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """Slots (B, K, D) and features (B, N, D) give new slots, and masks (B, K, N). MoTok passes no `bias`."""
        keys, values = self.key_value(features).chunk(2, -1)  # (B, N, D) each
        logits = self.query(slots) @ keys.mT / keys.shape[-1] ** 0.5  # q k^T / sqrt(D): (B, K, N)
        masks, read = compete(logits.float() + bias, values)  # (B, K, N), (B, K, D)

        # S = GRU(read, S), then S = S + MLP(S). The GRU learns how far a slot should move towards what it read.
        rows = self.gru(read.flatten(0, 1).to(slots.dtype), slots.flatten(0, 1))  # a row for each slot
        slots = rows.view_as(slots)
        return slots.float() + self.mlp(slots), masks


def mlp(dim: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, hidden), nn.ReLU(), nn.Linear(hidden, dim))


def self_attention(dim: int) -> nn.Module:
    """S = S + SelfAttention(Norm(S)), then S = S + MLP(Norm(S))."""
    return nn.TransformerEncoderLayer(dim, 8, 4 * dim, 0.0, batch_first=True, norm_first=True)


# ---- The motion loss (Section 3.1, from Bao et al. 2022) ---------------------------------------


def seg_loss(masks: Tensor, moving: Tensor) -> Tensor:
    """L_seg, the binary cross-entropy of every segment (B, C, N) with every `softened` mask (B, K, N): (B, C, K)."""
    # L_seg(m, A) = -mean(m log A + (1 - m) log(1 - A)), over the positions.
    # A matrix product takes that sum for all C x K pairs at once.
    with torch.autocast(masks.device.type, enabled=False):
        inside = moving @ masks.log().mT  # does the slot cover the segment?
        outside = (1 - moving) @ (1 - masks).log().mT  # and nothing else?
        return -(inside + outside) / masks.shape[-1]


def matched_loss(cost: Tensor, moving: Tensor) -> Tensor:
    """The motion loss, from L_seg (B, C, K). A segment (B, C, N) that is absent from a frame is all 0."""
    # Eq. 1: sigma = argmin sum_i L_seg(m_i, A_sigma(i)). Slots have no order, so we give each
    # segment a different slot, in the way that has the lowest total cost.
    matched = match(cost, present=moving.sum(-1) > 0)  # (B, C, K)

    # Eq. 2: L_motion = sum_i L_seg(m_i, A_sigma(i)). Only matched slots are taught. The rest are
    # free to take what stands still.
    return (cost * matched).sum() / len(cost)


@torch.compiler.disable  # SciPy runs on the CPU, so this is the one place where it must wait for a GPU
def match(cost: Tensor, present: Tensor) -> Tensor:
    """The Hungarian method finds the cheapest way to give each segment a slot of its own.

    It takes costs (B, C, K), and which segments are `present` (B, C). It returns 1 for each chosen pair, else 0.
    """
    cost_or_absent = torch.where(present[..., None], cost.detach().nan_to_num(0.0), -1)
    tables = cost_or_absent.cpu().numpy()  # the whole batch in one copy
    matched = torch.zeros(cost.shape).numpy()
    for frame, table in enumerate(tables):
        (rows,) = (table[:, 0] >= 0).nonzero()  # the segments that are present, as no real cost is negative
        chosen, slots = linear_sum_assignment(table[rows])
        matched[frame, rows[chosen], slots] = 1
    return torch.from_numpy(matched).to(cost.device)


def softened(masks: Tensor) -> Tensor:
    """Keep the masks a little away from 0 and 1, where the logarithms of L_seg are infinite."""
    return masks.float() * (1 - 2e-6) + 1e-6


def segments(ids: Tensor, count: int, cell: int = 4) -> Tensor:
    """Shrink motion segments to the grid of the masks: from id maps (B, H, W) to (B, C, N), with C = `count`.

    A position stands for a square cell of pixels. Its value is the share of that cell which the segment covers.
    """
    cells = F.pixel_unshuffle(ids[:, None], cell)  # (B, cell * cell, h, w): the ids in each cell
    cells = cells.flatten(2).long()  # (B, cell * cell, N)
    cells = cells.masked_fill(cells > count, 0)

    # Each pixel adds its part of the cell to the row of its id.
    B, _, N = cells.shape
    parts = torch.full(cells.shape, 1 / cell**2, device=ids.device)
    shares = torch.zeros(B, 1 + count, N, device=ids.device)
    shares.scatter_add_(1, cells, parts)
    return shares[:, 1:]  # id 0 is not a segment


def dice_loss(masks: Tensor, moving: Tensor) -> Tensor:
    """Ours. The Dice loss 1 - 2 sum(m A) / (sum(m) + sum(A)), of every segment with every mask: (B, C, K).

    L_seg is a mean over positions, so it costs almost nothing to miss a small object. Here all objects count equally.
    """
    with torch.autocast(masks.device.type, enabled=False):
        overlaps = moving @ masks.mT
        areas = moving.sum(-1)[:, :, None] + masks.sum(-1)[:, None]
        return 1 - 2 * overlaps / (areas + 1)


def motion_cost(masks: Tensor, moving: Tensor, dice: float = 0.0) -> Tensor:
    """What each segment (B, C, N) would cost with each mask (B, K, N): L_seg, and (ours) some Dice loss."""
    masks = softened(masks)
    cost = seg_loss(masks, moving)  # (B, C, K)
    if dice:
        cost = cost + dice * dice_loss(masks, moving)
    return cost


# ---- Tokens (Section 3.3) -----------------------------------------------------------------------


class Quantizer(nn.Module):
    """A codebook of M tokens that rounds any vector to its nearest one (van den Oord et al. 2017)."""

    def __init__(self, tokens: int, dim: int) -> None:
        super().__init__()
        self.codebook = nn.Parameter(torch.randn(tokens, dim) * 0.3)

    def forward(self, z_e: Tensor) -> tuple[Tensor, Tensor]:
        """Vectors (B, E, h, w) give their tokens z_q (B, E, h, w) and the tokens' ids (B, h, w)."""
        # Eq. 6: z_q = e_k, where k = argmin_j |z_e - e_j|, and e_j is row j of the codebook.
        # For speed, we expand |z - e|^2 = |z|^2 - 2 z.e + |e|^2, and drop |z|^2, which is the same for all j.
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
        """Eq. 9, optional: |identity - softmax(codebook codebook^T)|. A token should resemble only itself."""
        similarity = (self.codebook @ self.codebook.T).float().softmax(dim=1)  # (M, M)
        return F.mse_loss(similarity, torch.eye(len(similarity), device=similarity.device))


def pull_together(a: Tensor, b: Tensor, weight: float = 1.0) -> Tensor:
    """|sg[a] - b| + weight |sg[b] - a|, where sg stops the gradient: each side moves towards the other."""
    return F.mse_loss(b, a.detach()) + weight * F.mse_loss(a, b.detach())


def vqvae_decoder(dim: int, channels: int) -> nn.Sequential:
    """From a map of vectors (B, E, h, w) to an image (B, channels, H, W)."""
    return nn.Sequential(
        Residual(dim, dim, kernel=1), Residual(dim, dim, kernel=1),
        nn.ConvTranspose2d(dim, dim, 4, 2, 1, bias=False), nn.BatchNorm2d(dim), nn.ReLU(),
        nn.ConvTranspose2d(dim, channels, 4, 2, 1),
    )  # fmt: skip


class VQVAE(nn.Module):
    """An autoencoder whose code is a map of tokens. That map is what the slots must reconstruct."""

    def __init__(self, channels: int, tokens: int, dim: int, commitment: float = 1.0) -> None:
        super().__init__()
        self.commitment = commitment
        self.encoder = nn.Sequential(
            conv(channels, dim, 4, stride=2), nn.ReLU(), conv(dim, dim, 4, stride=2),
            Residual(dim, dim, kernel=1), Residual(dim, dim, kernel=1), nn.Conv2d(dim, dim, 1),
        )  # fmt: skip
        self.quantizer = Quantizer(tokens, dim)
        self.decoder = vqvae_decoder(dim, channels)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """An image (B, channels, H, W) gives z_q, the tokens' ids, the reconstruction, and the loss."""
        z_e = self.encoder(image)  # (B, E, h, w)
        z_q, ids = self.quantizer(z_e)
        reconstruction = self.decoder(self.quantizer.straight_through(z_e, z_q))

        # Eq. 7: L_VQVAE = |reconstruction - image| + |sg[z_e] - z_q| + |sg[z_q] - z_e|
        # The first term trains the encoder and the decoder. The paper writes it as a log-probability.
        # The second moves each token towards the vectors that were rounded to it.
        # The third, the commitment loss, keeps the encoder's vectors near their tokens.
        loss = F.mse_loss(reconstruction, image) + pull_together(z_e, z_q, self.commitment)
        return z_q, ids, reconstruction, loss


# ---- Slot decoders (Section 3.2) ----------------------------------------------------------------
# Each turns slots (B, K, D) and masks (B, K, h, w) into the map `decoded` (B, E, h, w). Table 1 compares them.


def coordinates(h: int, w: int, device: torch.device | None = None) -> Tensor:
    """The (y, x) of every position, from -1 to 1: (N, 2)."""
    rows, columns = torch.linspace(-1, 1, h, device=device), torch.linspace(-1, 1, w, device=device)
    return torch.cartesian_prod(rows, columns)


class Queries(nn.Module):
    """P: a learned vector for each position. In a decoder, it is that position's query to the slots."""

    def __init__(self, dim: int, h: int, w: int, fine: bool = False) -> None:
        super().__init__()
        # P starts as random waves, so that neighbours are similar.
        # From pure noise, the model would need many steps to learn this.
        frequencies = torch.randn(2, dim) * 2
        if fine:  # Ours, with head_start. Some short waves help the decoder to draw small objects sooner.
            frequencies = F.normalize(frequencies, dim=0) * torch.linspace(1, 7, dim)
        waves = torch.sin(coordinates(h, w) @ frequencies + torch.rand(dim) * 6.28)
        self.table = nn.Parameter(waves.T.reshape(1, dim, h, w))

    def forward(self, grid: Tensor) -> Tensor:
        table = F.interpolate(self.table, grid.shape[2:], mode="bilinear")  # for other frame sizes
        return table.flatten(2).mT  # (1, N, D)


class PerceiverDecoder(nn.Module):
    """Algorithm 1. The slots attend to each other. Then each position attends to the slots, at a cost of N x K."""

    def __init__(self, dim: int, outputs: int, h: int, w: int, fine: bool = False) -> None:
        super().__init__()
        self.queries = Queries(dim, h, w, fine)
        self.mix = self_attention(dim)
        self.query = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, dim, bias=False))
        self.key_value = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * dim, bias=False))
        self.head = nn.Linear(dim, outputs)

    def forward(self, slots: Tensor, masks: Tensor) -> Tensor:
        keys, values = self.key_value(self.mix(slots)).chunk(2, -1)  # (B, K, D) each
        queries = self.query(self.queries(masks)).expand(len(slots), -1, -1)  # (B, N, D)
        x = self.attend(queries[:, None], keys[:, None], values[:, None], masks)[:, 0]  # with one head
        return self.head(x).mT.unflatten(2, masks.shape[2:])  # (B, E, h, w)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, masks: Tensor) -> Tensor:
        # decoded = CrossAttention(P, S, S) = softmax(q k^T / sqrt(D)) v. The masks are not used here.
        # So a slot must itself store where its object is, or the object is drawn in the wrong place.
        return F.scaled_dot_product_attention(queries, keys, values)


class LinearDecoder(nn.Module):
    """Paint each slot where it attended. With `cnn`, two convolutions follow."""

    def __init__(self, dim: int, outputs: int, cnn: bool = False) -> None:
        super().__init__()
        # Eq. 4: decoded = CNN(Eq. 3). Without `cnn`, a 1x1 convolution changes the dimension from D to E.
        layers = [nn.Conv2d(dim, dim, 5, padding=2), nn.ReLU(), nn.Conv2d(dim, outputs, 3, padding=1)]
        self.head = nn.Sequential(*layers) if cnn else nn.Conv2d(dim, outputs, 1)

    def forward(self, slots: Tensor, masks: Tensor) -> Tensor:
        # Eq. 3: decoded(x) = sum_i S_i A_i(x) / sum_i A_i(x). The softmax has made the divisor 1.
        return self.head(torch.einsum("bkd,bkhw->bdhw", slots, masks))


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


# Table 1 compares tokens with other targets, or "spaces". These are the data that each space needs.
SPACES = {
    "vq": ["video"],
    "rgb": ["video"],
    "flow": ["flow"],
    "depth": ["depth"],
    "flow_depth": ["flow", "depth"],
    "vq_flow": ["flow"],
}
CHANNELS = {"video": 3, "flow": 2, "depth": 1}


def pixel_decoder(dim: int, outputs: int) -> nn.Sequential:
    """From the decoded map to RGB, flow or depth: six transposed convolutions, of which two double the size."""
    layers: list[nn.Module] = []
    for stride in (2, 1, 1, 2, 1):
        layers += [nn.ConvTranspose2d(dim, dim, 5, stride, 2, output_padding=stride - 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.ConvTranspose2d(dim, outputs, 3, padding=1))


def short_run_decoder(dim: int, outputs: int) -> nn.Sequential:
    """Ours. The VQ-VAE's decoder, on a centred map. A map that is all negative would pass no ReLU, and never learn."""
    return nn.Sequential(nn.BatchNorm2d(dim, affine=False), vqvae_decoder(dim, outputs))


# ---- Encoder (Section 3.1) ---------------------------------------------------------------------


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    """A convolution and its BatchNorm. It has no bias, because BatchNorm would cancel that."""
    layer = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


def for_convolutions(x: Tensor) -> Tensor:
    """For speed only. Convolutions are fastest when a pixel's channels lie side by side in memory.
    On Apple's GPUs that layout breaks BatchNorm, so there we keep the usual one."""
    return x.contiguous(memory_format=torch.contiguous_format if x.is_mps else torch.channels_last)


class Residual(nn.Module):
    """ResNet's basic block: x + body(x). In the VQ-VAE, the second convolution is 1x1."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> None:
        super().__init__()
        first, second = conv(inputs, outputs, 3, stride), conv(outputs, outputs, kernel)
        self.body = nn.Sequential(first, nn.ReLU(inplace=True), second)
        self.skip = nn.Identity() if (inputs, stride) == (outputs, 1) else conv(inputs, outputs, 1)
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        # We take the stride by hand. With under 8 channels, a strided 1x1 convolution crashes on some CPUs.
        thinned = x[:, :, :: self.stride, :: self.stride]
        return F.relu_(self.skip(thinned) + self.body(x))


def resnet(channels: int, blocks: int) -> nn.Sequential:
    """Turns a frame into features. It halves the size only twice, because masks need a fine grid."""
    layers = nn.Sequential(conv(3, channels, 7, stride=2), nn.ReLU(inplace=True))
    layers.append(Residual(channels, channels, stride=2))
    widths = [channels] * (2 * blocks) + [2 * channels] * (2 * blocks)  # two narrow stages, then two wide ones
    for inputs, outputs in pairwise(widths):
        layers.append(Residual(inputs, outputs))
    return layers


class ViT(nn.Module):
    """The backbone of the paper's Table B: a vision transformer that learns from scratch, in place of the
    ResNet. The paper gives no sizes. This one has the ResNet's grid, output width and number of blocks."""

    def __init__(self, dim: int, layers: int, h: int, w: int) -> None:
        super().__init__()
        self.patchify = nn.Conv2d(3, dim, 4, stride=4)
        self.places = Queries(dim, h, w)
        heads = 1 if dim % 32 else dim // 32
        self.blocks = nn.Sequential()
        for _ in range(layers):
            self.blocks.append(nn.TransformerEncoderLayer(dim, heads, 4 * dim, 0.0, batch_first=True, norm_first=True))
        self.norm = nn.LayerNorm(dim)

    def forward(self, frames: Tensor) -> Tensor:
        patches = self.patchify(frames)  # (B, dim, h, w)
        # The position code is scaled down, or it would hide the picture.
        x = patches.flatten(2).mT + 0.1 * self.places(patches)  # (B, N, dim)
        return self.norm(self.blocks(x)).mT.unflatten(2, patches.shape[2:])


class ConvGRU(nn.Module):
    """A memory at every position. Its gates are 3x3 convolutions, so it can notice what has moved nearby."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.gates = nn.Conv2d(inputs + hidden, 2 * hidden, 3, padding=1)
        self.candidate = nn.Conv2d(inputs + hidden, hidden, 3, padding=1)
        # At first the memory forgets quickly, so that it behaves the same in short and in long clips.
        nn.init.constant_(self.gates.get_parameter("bias")[hidden:], 2.0)

    def forward(self, x: Tensor, memory: Tensor) -> Tensor:
        """The ResNet's features of this frame, and the memory of those before, give the next memory."""
        gates = self.gates(torch.cat([x, memory], 1)).sigmoid()
        reset, update = gates.chunk(2, 1)  # how much of the memory to consult, and how much to replace
        candidate = self.candidate(torch.cat([x, reset * memory], 1)).tanh()
        return memory + update * (candidate - memory)  # (B, hidden, h, w)


# ---- Settings ----------------------------------------------------------------------------------

Space = Literal["vq", "rgb", "flow", "depth", "flow_depth", "vq_flow"]
Motion = Literal["auto", "plane", "flow", "parallax", "salient", "files", "gt", "all", "none"]


@dataclass
class Config:
    """The defaults are the paper's for MOVi-E (Appendix D). Each line is also a flag, with its comment as help."""

    slots: int = 24  # the largest number of objects in a scene, plus one for the background
    dim: int = 64  # the slot dimension; a multiple of 8
    backbone: Literal["resnet", "vit"] = "resnet"  # the encoder; the vit of Table B is not pretrained
    channels: int = 64  # width of the ResNet's first two stages; the last two have twice that
    blocks: int = 2  # residual blocks in each of the four stages; 2 makes a ResNet-18
    memory: int = 128  # channels of the ConvGRU
    decoder: Literal["linear", "cnn", "transformer", "perceiver"] = "perceiver"  # the slot decoder
    space: Space = "vq"  # what the slots must reconstruct
    tokens: int = 64  # size of the codebook; more for richer scenes
    token_dim: int = 64  # the token dimension, and the width of the VQ-VAE and pixel decoder

    motion: Motion = "flow"  # where the motion masks come from; see docs/data.md
    motion_weight: float = 1.0  # lambda of Eq. 10; lower it if the motion masks are poor
    contrast_weight: float = 0.05  # lambda_c of Eq. 10; 0 turns Eq. 9 off
    redraw_weight: float = 1.0  # weight of Eq. 8's last two terms; 0 leaves the slots only the motion loss
    token_weight: float = 1.0  # weight of Eq. 8's guidance loss; 0 stops the slots from moving the tokens
    commitment: float = 1.0  # weight of the last term of Eq. 7; lower it if the tokens become too similar

    height: int = 128  # frames are resized to this many rows
    width: int = 128  # and this many columns; both are multiples of 4
    frames: int = 6  # frames in a training clip; more frames teach tracking, but take more time
    flip: bool = False  # mirror half of the training samples; helps on small data sets
    steps: int = 76_000  # updates of the weights; more is better
    batch_size: int = 64  # samples in a step, over all processes
    optimizer: Literal["adam", "muon"] = "adam"  # muon learns more in a short run
    lr: float = 5e-4  # peak learning rate; lower it if the loss jumps
    warmup: int = 3000  # steps over which the learning rate rises to its peak
    schedule: Literal["exponential", "linear", "cosine"] = "exponential"  # how the learning rate then falls
    half_life: int = 50_000  # steps in which the exponential schedule halves the learning rate
    clip: float = 1.0  # largest gradient norm allowed

    # Ours: aids for short runs. By default they are off. `first_reads` is 2, as in the authors' code.
    first_reads: int = 2  # how often the slots read a clip's first frame
    every_read: bool = False  # each of those reads gets the motion loss, not only the last
    warm_memory: int = 0  # the ConvGRU sees a clip's first frame this many more times
    frame_gap: int = 1  # the frames of a training clip are up to this far apart, so that objects move more
    link: bool = False  # a motion segment prefers the slot that covered its place one frame earlier
    dice: float = 0.0  # weight of an overlap term in the motion loss, for small objects
    head_start: bool = False  # use initial weights with which the slots learn to reconstruct sooner
    pixel_decoder: Literal["paper", "vqvae"] = "paper"  # without tokens; vqvae learns sooner, and standardises depth
    slow_lr: float = 1.0  # with muon: a factor on the learning rate of the matrices in MoTok.slow_parts
    weight_decay: float = 0.0  # with muon: how fast the other matrices shrink

    def __post_init__(self) -> None:
        if self.height % 4 or self.width % 4 or self.dim % 8:
            raise ValueError("--height and --width must be multiples of 4, and --dim of 8")


# ---- The model ----------------------------------------------------------------------------------


State = dict[str, Any]  # all that is known at one frame: "frame", "memory", "features", "slots" and "masks"


class MoTok(nn.Module):
    """The paper's model. Give it a Config, or the settings that differ from the paper's: MoTok(slots=5).

    A batch holds "video" (B, T, 3, H, W) in 0..1, and for training "motion" (B, T, H, W): ids of the things
    that move, with 0 for the rest. A space other than vq and rgb also takes "flow" or "depth".
    """

    temporal = True  # it trains on clips, and is scored on whole clips

    def __init__(self, config: Config | None = None, **settings: Any) -> None:
        super().__init__()
        self.config = c = replace(config or Config(), **settings)
        self.needs = sorted({"video", *SPACES[c.space]})  # what train.py is to put into a batch
        if c.motion != "none":
            self.needs.append("motion")

        self.resnet = self.make_backbone()
        self.conv_gru = ConvGRU(2 * c.channels, c.memory)
        self.project = nn.Linear(c.memory, c.dim)
        self.position = nn.Linear(2, c.dim)
        self.mlp = mlp(c.dim, c.dim)
        self.first_slots = nn.Parameter(torch.randn(c.slots, c.dim))  # S^0
        self.slot_attention = SlotAttention(c.dim)
        self.predictor = self_attention(c.dim)
        self.decoder = self.make_decoder(c.height // 4, c.width // 4)
        outputs = sum(CHANNELS[name] for name in SPACES[c.space])
        if c.space.startswith("vq"):
            self.vqvae = VQVAE(outputs, c.tokens, c.token_dim, c.commitment)
        else:
            make = short_run_decoder if c.pixel_decoder == "vqvae" else pixel_decoder
            self.pixel_decoder = make(c.token_dim, outputs)

        # Ours. A high learning rate suits the ResNet and the slot decoder. It makes the parts below unstable.
        slow_parts = ["conv_gru.", "mlp.", "slot_attention.", "predictor.", "vqvae."]
        if c.pixel_decoder == "vqvae":
            slow_parts.append("pixel_decoder.")
        self.slow_parts = tuple(slow_parts) if c.slow_lr != 1 else ()
        if c.head_start:
            self.head_start()

    def head_start(self) -> None:
        """Ours. Initial weights with which the slots learn to draw sooner."""
        for name, layer in self.named_modules():
            # The VQ-VAE's blocks start as identities, so that similar colours get similar tokens.
            if isinstance(layer, Residual) and name.startswith(("vqvae", "pixel_decoder")):
                nn.init.zeros_(layer.get_parameter("body.2.1.weight"))  # the scale of the block's last BatchNorm
            # Large queries make the perceiver's attention sharp, so that a position attends to one slot, not to all.
            if type(layer) is PerceiverDecoder:
                nn.init.constant_(layer.get_parameter("query.0.weight"), 3.0)

    def make_backbone(self) -> nn.Module:
        c = self.config
        if c.backbone == "vit":
            return ViT(2 * c.channels, 4 * c.blocks, c.height // 4, c.width // 4)
        return resnet(c.channels, c.blocks)

    def make_decoder(self, h: int, w: int) -> nn.Module:
        c = self.config
        if c.decoder in ("linear", "cnn"):
            return LinearDecoder(c.dim, c.token_dim, cnn=c.decoder == "cnn")
        if c.decoder == "transformer":
            return TransformerDecoder(c.dim, c.token_dim, h, w)
        if c.decoder == "perceiver":
            return PerceiverDecoder(c.dim, c.token_dim, h, w, fine=c.head_start)
        raise ValueError(f"--decoder {c.decoder} is not built anywhere; add it to make_decoder")

    def encode(self, video: Tensor) -> Tensor:
        """Each frame alone through the ResNet: (B, T, 2 * channels, h, w)."""
        frames = for_convolutions(video.flatten(0, 1) * 2 - 1)  # (BT, 3, H, W), -1 to 1
        return self.resnet(frames).unflatten(0, video.shape[:2])

    def frame_features(self, encoded: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """One encoded frame, and the memory of those before, give its features (B, N, D) and the next memory."""
        B, _, h, w = encoded.shape
        if memory is None:
            memory = for_convolutions(encoded.new_zeros(B, self.project.in_features, h, w))
            # Ours. Fill the memory first, so that it is as full in a short training clip as in a long clip.
            for _ in range(self.config.warm_memory):
                memory = self.conv_gru(encoded, memory).detach()
        remembered = self.conv_gru(encoded, memory)  # (B, memory, h, w)
        features = self.project(remembered.flatten(2).mT).relu()  # (B, N, D)
        # Two objects that look the same get the same features. The position code tells them apart.
        return self.mlp(features + self.position(coordinates(h, w, encoded.device))), remembered

    def read(self, slots: Tensor, state: State) -> State:
        """The slots take in one frame."""
        slots, masks = self.slot_attention(slots, state["features"])  # (B, K, D), (B, K, N)
        return {"slots": slots, "masks": masks}

    def track(self, video: Tensor, state: State | None = None) -> dict[str, Any]:
        """Frames give features (B, T, N, D), slots (B, T, K, D), masks (B, T, K, h, w), and the state to go on from.

        The state holds all that the model remembers. So you can also pass a long clip in a few frames at
        a time, each with the state of the call before. In evaluation, that gives the same result.
        """
        encoded = self.encode(video)
        history, reads_masks = [], []
        for frame, encoded_frame in zip(video.unbind(1), encoded.unbind(1), strict=True):
            reads = 1
            if state is None:
                state = {"memory": None, "slots": self.first_slots.expand(len(video), -1, -1)}
                reads = self.config.first_reads  # the first slots know nothing of this clip, so they need more rounds
            features, memory = self.frame_features(encoded_frame, state["memory"])
            state = state | {"frame": frame, "features": features, "memory": memory}
            for _ in range(reads):
                # A slot starts from its last value, and so it tends to keep its object. First the
                # slots attend to each other, to predict where their objects are now.
                predicted = F.layer_norm(self.predictor(state["slots"]), [self.config.dim])
                state = state | self.read(predicted, state)
                reads_masks.append(state["masks"])
            history.append(state)

        out: dict[str, Any] = {}
        for name in ("features", "slots", "masks"):
            out[name] = torch.stack([past[name] for past in history], 1)
        early_reads = len(reads_masks) - len(history)  # the extra reads of a clip's first frame
        out["early_masks"] = reads_masks[:early_reads]
        return out | {"masks": out["masks"].unflatten(3, encoded.shape[3:]), "state": state}

    def target(self, batch: dict[str, Tensor]) -> Tensor:
        """What must be reconstructed: the frames, or with --space their flow or depth. (BT, channels, H, W)"""
        scaled = {"video": lambda x: x * 2 - 1, "flow": lambda x: x, "depth": torch.log1p}
        if self.config.pixel_decoder == "vqvae":  # Ours. Log depth is far from 0, and a short run does not learn it.
            scaled["depth"] = lambda x: F.layer_norm(x.log1p(), x.shape[2:])  # each frame gets mean 0 and variance 1
        parts = [scaled[name](batch[name]) for name in SPACES[self.config.space]]
        return for_convolutions(torch.cat(parts, 2).flatten(0, 1))

    def reconstruct(self, slots: Tensor, masks: Tensor, batch: dict[str, Tensor]) -> dict[str, Any]:
        """The reconstruction losses, the tokens and the reconstruction. Each frame is treated alone."""
        c = self.config
        B, T = slots.shape[:2]
        target = self.target(batch)
        decoded = self.decoder(slots.flatten(0, 1), masks.flatten(0, 1))  # (BT, E, h, w)

        if not c.space.startswith("vq"):  # L_recon is the squared error of pixels, flow or depth
            picture = self.pixel_decoder(decoded)
            return {"losses": {"redraw": F.mse_loss(picture, target)}, "reconstruction": picture.unflatten(0, (B, T))}

        # This picture comes from the VQ-VAE alone. For the picture that the slots make, call `draw`.
        z_q, ids, picture, vqvae_loss = self.vqvae(target)

        # Eq. 8: L_recon = L_VQVAE + |sg[decoded] - z_q| + |sg[z_q] - decoded|
        # The last term is the reconstruction loss, which teaches the slots. The middle term is the guidance loss,
        # which moves the tokens towards what the slots decode. Motion shapes the slots, so it also guides the tokens.
        losses = {"vqvae": vqvae_loss, "redraw": pull_together(z_q, decoded, c.token_weight)}
        losses["contrast"] = self.vqvae.quantizer.contrast()  # Eq. 9
        return {"losses": losses, "tokens": ids.unflatten(0, (B, T)), "reconstruction": picture.unflatten(0, (B, T))}

    def motion_losses(self, out: dict[str, Any], moving: Tensor) -> dict[str, Tensor]:
        """Eq. 1-2, for the output of `track` and every frame's segments (BT, C, N)."""
        c, masks = self.config, out["masks"].flatten(3)  # (B, T, K, N)
        cost = motion_cost(masks.flatten(0, 1), moving, c.dice)  # (BT, C, K)

        # Ours. Eq. 1 matches each frame alone, so two slots could swap their objects at no cost.
        # With `link`, a segment prefers the slot that covered its place one frame earlier.
        # This term changes only the matching. It shows in the logged loss, but has no gradient.
        if c.link:
            before = torch.cat([masks[:, :1], masks[:, :-1]], dim=1)  # the first frame has no earlier one
            cost = cost + 0.3 * dice_loss(before.detach().flatten(0, 1), moving)

        # Ours. The extra reads of the first frame get the loss too. This teaches a read not to damage good masks.
        # The slots need that in a long clip, because they train on only two frames.
        if c.every_read and out["early_masks"]:
            first = moving[:: masks.shape[1]].repeat(len(out["early_masks"]), 1, 1)  # each clip's first frame
            early = motion_cost(torch.cat(out["early_masks"]), first, c.dice)  # (reads x B, C, K)
            # All reads are matched in one call. The loss is the mean over the early reads plus that over the frames.
            total = len(cost) + len(early)
            cost = torch.cat([cost * total / len(cost), early * total / len(early)])
            moving = torch.cat([moving, first])
        return {"motion": matched_loss(cost, moving)}

    def loss_weights(self) -> dict[str, Any]:
        """A term that is not named here has a weight of 1."""
        c = self.config
        return {"motion": c.motion_weight, "contrast": c.contrast_weight, "redraw": c.redraw_weight}

    def forward(self, batch: dict[str, Tensor], state: State | None = None) -> dict[str, Any]:
        """The outputs of `track` and `reconstruct`, and the loss of Eq. 10."""
        out = self.track(batch["video"], state)
        if any(name not in batch for name in SPACES[self.config.space]):
            return out  # to find objects, the model needs only frames, and no flow or depth

        out |= self.reconstruct(out["slots"], out["masks"], batch)
        losses = out["losses"]  # a term that you add here is trained on, logged and plotted under its name
        if "motion" in batch:
            most = max(32, self.config.slots + 8)  # a fixed limit, as counting the segments would stall a GPU
            losses |= self.motion_losses(out, segments(batch["motion"].flatten(0, 1), most))

        # Eq. 10: L = lambda L_motion + L_recon + lambda_c L_contrastive, where L_recon is "vqvae" + "redraw"
        weights = self.loss_weights()
        out["loss"] = sum(weights.get(name, 1.0) * term for name, term in losses.items())
        return out

    def paint(self, slots: Tensor, masks: Tensor) -> Tensor:
        """The slots' own version of `target`. With tokens, the VQ-VAE's decoder gets the slots' map, not rounded."""
        decoded = self.decoder(slots, F.normalize(masks + 1e-8, p=1, dim=1))
        to_picture = self.vqvae.decoder if self.config.space.startswith("vq") else self.pixel_decoder
        return to_picture(decoded)

    def draw(self, slots: Tensor, masks: Tensor) -> Tensor:
        """Slots (B, K, D) with masks (B, K, h, w) as a picture (B, 3, H, W) in 0..1. Try to leave out a slot."""
        painted = self.paint(slots, masks)
        if SPACES[self.config.space] == ["video"]:
            return (painted / 2 + 0.5).clamp(0, 1)
        return painted.repeat(1, 3, 1, 1)[:, :3].sigmoid()  # flow or depth, repeated to fill three false colours


Model = MoTok  # the name by which train.py builds a file's model

# ---- Presets ------------------------------------------------------------------------------------


def preset(name: str, data: str) -> Config:
    """The sizes for this data. All presets but `paper` add one recipe for short runs, the same on all data."""
    c = sizes(name, data)
    if name == "paper":
        return c

    # Ours. docs/results.md has the scores with and without these aids.
    c = replace(c, optimizer="muon", slow_lr=0.3)  # learn more in each step
    c = replace(c, motion_weight=0.05, commitment=0.1, head_start=True, pixel_decoder="vqvae")  # learn to draw
    c = replace(c, dice=0.25, first_reads=4, every_read=True)  # find small objects, and keep good masks
    return replace(c, link=True, frame_gap=6, warm_memory=2, weight_decay=0.05)  # for long, crowded clips


def sizes(name: str, data: str) -> Config:
    """`quick` is sized for minutes on a CPU, and `gpu` for an hour. `paper` is Appendix D, with its 500 epochs
    converted to steps. docs/data.md describes the data sets and the values of `motion`."""
    paper = Config(slots=11 if data in ("movi_a", "movi_b", "movi_c") else 24)
    if data in ("coco", "voc"):  # photos do not move
        paper = replace(paper, frames=1, motion="none")
    if data in ("toy", "npy"):  # data.py finds these motion masks by itself
        paper = replace(paper, motion="plane" if data == "toy" else "auto")
    if name == "paper":
        # KITTI's steps count both cameras. The paper starts it from a TRI-PD run (Section 4.4): use --init_from.
        driving = replace(paper, slots=45, tokens=128, frames=5, batch_size=8, clip=0.05, motion="files")
        if data == "tri_pd":
            return replace(driving, height=480, width=968, steps=58_000)
        if data == "kitti":
            return replace(driving, height=368, width=1248, steps=19_000)
        return paper

    c = replace(paper, slots=8, channels=16, blocks=1, memory=32, dim=48, token_dim=8, height=64, width=64)
    c = replace(c, frames=min(c.frames, 2), flip=True, steps=2000, batch_size=8, lr=2e-3, warmup=40, schedule="linear")
    if data.startswith(("movi", "scenes")):
        # These scenes have many small objects, so they need the full frame size.
        # Ours. Few of the objects move. The camera does, and its parallax gives outlines of the others.
        c = replace(c, slots=paper.slots, height=128, width=128, memory=16, steps=1400, motion="parallax")
    elif data in ("folder", "davis"):
        c = replace(c, slots=6, height=96, width=160, frames=3, batch_size=3, steps=1000, motion="salient")
    elif data == "tri_pd":
        c = replace(c, slots=16, height=96, width=192, batch_size=4, motion="files")
    elif data == "kitti":
        c = replace(c, slots=16, height=64, width=216, batch_size=4)
    if name == "quick":
        return c

    c = replace(c, channels=32, blocks=2, memory=64, dim=64, token_dim=32, steps=24_000, lr=1e-3, warmup=500)
    if data in ("tri_pd", "kitti", "folder", "davis"):  # twice the rows and columns, in smaller batches
        return replace(c, height=2 * c.height, width=2 * c.width, frames=5, batch_size=4)
    # Longer clips teach tracking, so we take the paper's length where the data has so many frames.
    frames = {"scenes_wild": 2, "scenes_track": 3}.get(data, paper.frames)
    return replace(c, frames=frames, batch_size=72 // frames)


# ---- Smaller departures from the paper ----------------------------------------------------------
# This list is for those who compare us with the paper or with the authors' code. Students can skip it.
# This file follows the authors' code, and not the paper, in these points:
#   - A position code, a LayerNorm and an MLP stand between the ConvGRU and the slots.
#   - A slot takes in what it read through a GRU cell and an MLP. The first frame is read twice, or `first_reads` times.
#   - The norms of Eq. 7-9 are mean squares, and the cross-entropy of Eq. 2 is a mean over positions.
#     So Eq. 9 is a mean over M x M numbers, which is far weaker than the paper's norm.
#   - The perceiver's cross-attention has one head. The VQ-VAE has two residual blocks on each side.
# It follows the paper, and not that code, in these points:
#   - The ResNet's widths, the one-layer ConvGRU and perceiver, and the learned first slots.
#   - Eq. 1-2 match each frame alone and sum over its real masks. Frames are then averaged; their
#     code averages masks and sums clips, so that its loss grows with the batch.
#   - The settings for driving. Their code has a slot dimension of 128, batches of 4, and AdamW with a learning
#     rate of 4e-4 and a weight decay of 0.05. On KITTI it has lambda_c = 1, and clips gradients at 1.
#   - The motion loss on MOVi. Their released train_movi.py has none.
# It differs from both in these points:
#   - By default the motion masks come from geometry, not from a trained detector. They are
#     averaged down to the grid, not sampled, so that small objects survive.
#   - The slots attend to each other before every read, in a stock pre-norm layer; their code does
#     so only between frames.
#   - LayerNorm acts on each position alone and the decoder's queries are resized, so that one set of
#     weights serves any frame size. The queries have no dropout, and the VQ-VAE no final tanh.
#   - At the start the queries are smooth, the ConvGRU's memory is short, and the tokens' scale is
#     0.3, where theirs lie within 1/M of 0. In evaluation, BatchNorm uses its running statistics.
#   - The perceiver's 8 heads share the slot dimension, and its MLP has a ReLU: 67,000 weights. In their
#     code each head is 64 wide and the MLP has a GEGLU: 202,000. Slot attention's q, k and v have no biases.
#   - Convolutions start as PyTorch has them; their code has Kaiming's rule in the ResNet and Xavier's in the VQ-VAE.
#   - The VQ-VAE's encoder ends in one more 1x1 convolution, and its blocks have their ReLU last.
#   - The pixel decoder is --token_dim wide, which is 8 under `quick`. Theirs is 64 or more, with 4x4 kernels
#     where it doubles the size. `quick` and `gpu` use the VQ-VAE's decoder in its place, and standardise depth.
#   - On TRI-PD, their motion loss is 8/C times ours with true masks, and 40/C times ours with estimated ones.
#   - Motion segments with high ids are ignored. The limit is 32, or the number of slots plus 8 if that is more.

if __name__ == "__main__":
    model = MoTok(preset("quick", "toy"))
    out = model({"video": torch.rand(2, 3, 3, 64, 64), "motion": torch.randint(4, (2, 3, 64, 64))})
    out["loss"].backward()
    for name in ("slots", "masks", "tokens", "reconstruction"):
        print(name, tuple(out[name].shape))
    print({name: round(term.item(), 4) for name, term in out["losses"].items()})
