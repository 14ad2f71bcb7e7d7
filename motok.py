"""MoTok: Object Discovery from Motion-Guided Tokens (Bao et al., CVPR 2023, arXiv 2303.15555).

A few vectors, the slots, compete for the positions of each frame and are handed on to the next
frame. Two things push each slot onto one object. Together the slots must redraw the frame, not as
pixels but as a map of tokens: the few learned vectors to which an autoencoder, the VQ-VAE, rounds
each patch. And wherever something moves, one slot's attention must match its outline, a motion
segment, which comes from optical flow and not from a label. What is learned on moving things
carries over to things that stand still.

    frames -> ResNet -> ConvGRU -> slot attention -> slots -> slot decoder -> decoded
       |                                 |                                      |  Eq. 8
       |                          attention masks <- Eq. 1-2 -> motion masks    |
       +----> VQ-VAE encoder -> nearest token (Eq. 6) -> z_q <------------------+
                                                          +-> VQ-VAE decoder -> frames (Eq. 7)

Down to the line "the paper ends here" stands the paper's model, which trains without the rest. For the
idea, read SlotAttention, matched_loss and MoTok. Below it are our additions, and the settings of train.py.

Shapes: B clips, T frames, H x W pixels, h x w = N positions (a quarter of each side), K slots,
D numbers in a slot, M tokens of E numbers, C motion segments. Formulas write m for a segment, S for
the slots and A for their attention masks, which the paper calls W; its map F is `decoded`.

Departures from the paper. The first two are ours, for short runs.
  - `with_colour` tells each slot its mean colour and place. Without it the slots draw nothing.
  - The last term of Eq. 7 has a weight of 0.1, not 1. With 1 they hardly beat one flat colour.
  - As in the authors' code, each |a - b| of Eq. 7-9 is a mean square, a slot is updated by a GRU, the
    slots attend to each other between frames, and the first frame is read twice. Details end the file.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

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
        """Slots (B, K, D) and features (B, N, D) give new slots, and masks (B, K, N). In the paper `bias` is 0."""
        keys, values = self.key_value(features).chunk(2, -1)  # (B, N, D) each
        logits = self.query(slots) @ keys.mT / keys.shape[-1] ** 0.5 + bias  # (B, K, N)

        # A Transformer would take this softmax over positions, and every slot could then look at
        # the same object. Over slots, each position has one unit of attention to give away, so
        # what one slot wins the others lose. This competition is what separates objects.
        masks = logits.float().softmax(dim=1)  # A

        # Each slot reads A v, as a mean: a slot that holds the sky is no louder than one with a cup.
        weights = F.normalize(masks + 1e-8, p=1, dim=2)  # each slot's now sum to 1
        read = weights @ values  # (B, K, D)

        # S = GRU(read, S), then S + MLP(S): a slot learns how much of what it read to take in.
        rows = self.gru(read.flatten(0, 1).to(slots.dtype), slots.flatten(0, 1))  # a row for each slot
        slots = rows.view_as(slots)
        return slots.float() + self.mlp(slots), masks


def with_colour(slots: Tensor, masks: Tensor, frame: Tensor) -> Tensor:
    """Write into five of each slot's numbers the mean colour and place of what it holds in a frame (B, 3, H, W).

    Not in the paper. Outlines can be found without knowing colours, so the encoder soon drops them, before
    the decoder has learned a use for them. The slots would then draw every object in one shade.
    """
    colours = F.avg_pool2d(frame * 2 - 1, 4)  # (B, 3, h, w)
    places = coordinates(colours.shape[2], colours.shape[3], frame.device).expand(len(frame), -1, -1)
    cells = torch.cat([colours.flatten(2).mT, places], dim=2)  # (B, N, 5)
    means = F.normalize(masks + 1e-8, p=1, dim=2) @ cells  # (B, K, 5)
    return torch.cat([8 * means.float(), slots[..., 5:]], dim=2)  # 8: loud enough to be heard among the rest


def self_attention(dim: int) -> nn.Module:
    """S = S + SelfAttention(Norm(S)), then S = S + MLP(Norm(S))."""
    return nn.TransformerEncoderLayer(dim, 8, 4 * dim, 0.0, batch_first=True, norm_first=True)


# ---- The motion loss (Section 3.1) -------------------------------------------------------------


def segments(ids: Tensor, count: int | None = None, cell: int = 4) -> Tensor:
    """Id maps (B, H, W) to the share of each square cell that each of the ids 1 to `count` covers: (B, C, N)."""
    if count is None:  # to read this makes the host wait for a GPU, so a model gives a count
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


def softened(masks: Tensor) -> Tensor:
    """In float32 and off the ends of 0..1, where logarithms are infinite."""
    return masks.float() * (1 - 2e-6) + 1e-6


def seg_loss(masks: Tensor, moving: Tensor) -> Tensor:
    """L_seg of every segment (B, C, N) with every `softened` mask (B, K, N): (B, C, K)."""
    # L_seg(m, A) = -mean(m log A + (1 - m) log(1 - A))
    with torch.autocast(masks.device.type, enabled=False):
        inside = moving @ masks.log().mT  # does the slot cover the segment?
        outside = (1 - moving) @ (1 - masks).log().mT  # and nothing else?
        return -(inside + outside) / masks.shape[-1]


def matched_loss(cost: Tensor, moving: Tensor) -> Tensor:
    """The motion loss, from L_seg (B, C, K). A segment (B, C, N) that is absent from a frame is all 0."""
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

# What each reconstruction space of Table 1 asks of the data, and how many channels that has.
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


def pull_together(a: Tensor, b: Tensor, weight: float = 1.0) -> Tensor:
    """|sg[a] - b| + weight |sg[b] - a|, where sg stops the gradient: each side moves towards the other."""
    return F.mse_loss(b, a.detach()) + weight * F.mse_loss(a, b.detach())


class VQVAE(nn.Module):
    """An autoencoder whose code is a map of tokens. That map is what the slots must redraw."""

    def __init__(self, channels: int, tokens: int, dim: int, commitment: float = 1.0) -> None:
        super().__init__()
        self.commitment = commitment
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

        # Eq. 7: L_VQVAE = -log p(image | z_q) + |sg[z_e] - z_q| + |sg[z_q] - z_e|. The paper omits
        # the minus. For Gaussian noise, -log p is the squared error.
        # The last term commits the encoder to its tokens. At the paper's weight of 1 it outweighs the picture:
        # the tokens huddle together, and the slots gain little by telling red from green. So MoTok passes 0.1.
        loss = F.mse_loss(redrawn, image) + pull_together(z_e, z_q, self.commitment)
        return z_q, ids, redrawn, loss


# ---- The model ----------------------------------------------------------------------------------


class MoTok(nn.Module):
    """The paper's model, by default at its size for MOVi-E (Appendix D).

    A batch holds "video" (B, T, 3, H, W) in 0..1, and for training "motion" (B, T, H, W): ids of the things
    that move, with 0 for the rest. A space other than vq and rgb also takes "flow" or "depth".
    """

    def __init__(
        self,
        slots: int = 24,
        channels: int = 64,  # of the ResNet's first stages
        blocks: int = 2,  # in each of its stages
        memory: int = 128,  # channels of the ConvGRU
        dim: int = 64,
        tokens: int = 64,
        token_dim: int = 64,
        height: int = 128,
        width: int = 128,
        decoder: str = "perceiver",
        space: str = "vq",
        motion_weight: float = 1.0,  # lambda of Eq. 10
        contrast_weight: float = 0.05,  # its lambda_c
        commitment: float = 0.1,  # see VQVAE
    ) -> None:
        super().__init__()
        self.space, self.weights = space, {"motion": motion_weight, "contrast": contrast_weight}
        self.most_segments = max(32, slots + 8)  # in one frame; a fixed number spares a wait for the GPU
        self.resnet = self.make_resnet(channels, blocks)
        self.conv_gru = ConvGRU(2 * channels, memory)
        self.project = nn.Linear(memory, dim)
        self.position = nn.Linear(2, dim)
        self.mlp = mlp(dim, dim)
        self.first_slots = nn.Parameter(torch.randn(slots, dim))  # S^0
        self.slot_attention = SlotAttention(dim)
        self.predictor = self_attention(dim)
        self.decoder = self.make_decoder(decoder, dim, token_dim, height // 4, width // 4)
        outputs = sum(CHANNELS[name] for name in SPACES[space])
        if space.startswith("vq"):
            self.vqvae = VQVAE(outputs, tokens, token_dim, commitment)
        else:
            self.pixel_decoder = pixel_decoder(token_dim, outputs)

    def make_resnet(self, channels: int, blocks: int) -> nn.Module:
        """This and the next are methods so that a subclass can bring its own."""
        return resnet(channels, blocks)

    def make_decoder(self, name: str, dim: int, outputs: int, h: int, w: int) -> nn.Module:
        if name in ("linear", "cnn"):
            return LinearDecoder(dim, outputs, cnn=name == "cnn")
        if name == "transformer":
            return TransformerDecoder(dim, outputs, h, w)
        if name == "perceiver":
            return PerceiverDecoder(dim, outputs, h, w)
        raise ValueError(f"--decoder {name} is not built anywhere; add it to make_decoder")

    def encode(self, video: Tensor) -> Tensor:
        """Each frame alone through the ResNet: (B, T, 2 * channels, h, w)."""
        frames = for_convolutions(video.flatten(0, 1) * 2 - 1)  # (BT, 3, H, W), -1 to 1
        return self.resnet(frames).unflatten(0, video.shape[:2])

    def recall(self, encoded: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """One encoded frame, and the memory of those before, give its features (B, N, D) and the next memory."""
        B, _, h, w = encoded.shape
        if memory is None:
            memory = for_convolutions(encoded.new_zeros(B, self.project.in_features, h, w))
        remembered = self.conv_gru(encoded, memory)  # (B, memory, h, w)
        features = self.project(remembered.flatten(2).mT).relu()  # (B, N, D)
        # Convolutions cannot tell two like objects apart. Their positions can.
        return self.mlp(features + self.position(coordinates(h, w, encoded.device))), remembered

    def track(self, video: Tensor, state: Any = None) -> tuple[Tensor, Tensor, Any]:
        """Frames give slots (B, T, K, D), masks (B, T, K, h, w), and the state to go on from.

        The state is all that is kept of the past, so a clip of any length can pass through one
        frame at a time, in constant memory. In evaluation the result is the same.
        """
        memory, slots = state or (None, self.first_slots.expand(len(video), -1, -1))
        all_slots, all_masks = [], []
        for t, encoded in enumerate(self.encode(video).unbind(1)):
            features, memory = self.recall(encoded, memory)
            # The first slots know nothing of this clip, so they get a second look.
            for _ in range(2 if t == 0 and state is None else 1):
                # A slot starts from where it ended last, and so tends to keep its object. First the
                # slots attend to each other, to guess where their objects are now.
                slots = F.layer_norm(self.predictor(slots), slots.shape[-1:])
                slots, masks = self.slot_attention(slots, features)  # (B, K, D), (B, K, N)
                slots = with_colour(slots, masks, video[:, t])
            all_slots.append(slots)
            all_masks.append(masks.unflatten(2, encoded.shape[2:]))
        return torch.stack(all_slots, 1), torch.stack(all_masks, 1), (memory, slots)

    def reconstruct(self, slots: Tensor, masks: Tensor, batch: dict[str, Tensor]) -> dict[str, Any]:
        """The losses of redrawing a batch, and what comes out on the way. Here every frame stands alone."""
        B, T = slots.shape[:2]
        scaled = {"video": lambda x: x * 2 - 1, "flow": lambda x: x, "depth": torch.log1p}
        parts = [scaled[name](batch[name]) for name in SPACES[self.space]]
        target = for_convolutions(torch.cat(parts, 2).flatten(0, 1))  # (BT, channels, H, W)
        decoded = self.decoder(slots.flatten(0, 1), masks.flatten(0, 1))  # (BT, E, h, w)

        if not self.space.startswith("vq"):  # L_recon is the squared error of pixels, flow or depth
            redrawn = self.pixel_decoder(decoded)
            return {"losses": {"redraw": F.mse_loss(redrawn, target)}, "reconstruction": redrawn.unflatten(0, (B, T))}

        # The VQ-VAE's own picture has seen no slot. For the slots' picture, call `draw`.
        z_q, ids, picture, vqvae_loss = self.vqvae(target)
        losses = {"vqvae": vqvae_loss, "redraw": self.redraw_loss(decoded, z_q)}
        losses["contrast"] = self.vqvae.quantizer.contrast()  # Eq. 9
        return {"losses": losses, "tokens": ids.unflatten(0, (B, T)), "reconstruction": picture.unflatten(0, (B, T))}

    def redraw_loss(self, decoded: Tensor, z_q: Tensor) -> Tensor:
        # Eq. 8: L_recon = L_VQVAE + |sg[decoded] - z_q| + |sg[z_q] - decoded|; here, the last two terms. The
        # slots learn to draw the tokens, and the tokens move to what slots can draw. So motion guides them.
        return pull_together(z_q, decoded)

    def forward(self, batch: dict[str, Tensor], state: Any = None) -> dict[str, Any]:
        """Slots, masks and state; the loss and its terms; tokens and reconstruction."""
        slots, masks, state = self.track(batch["video"], state)
        out = self.reconstruct(slots, masks, batch)
        losses = out["losses"]
        if "motion" in batch:
            moving = segments(batch["motion"].flatten(0, 1), count=self.most_segments)  # (BT, C, N)
            attention = softened(masks.flatten(0, 1).flatten(2))  # (BT, K, N)
            losses["motion"] = matched_loss(seg_loss(attention, moving), moving)

        # Eq. 10: L = lambda L_motion + L_recon + lambda_c L_contrastive, where L_recon is "vqvae" + "redraw"
        loss = sum(self.weights.get(name, 1.0) * term for name, term in losses.items())
        return out | {"loss": loss, "slots": slots, "masks": masks, "state": state}

    def draw(self, slots: Tensor, masks: Tensor) -> Tensor:
        """What slots (B, K, D) with masks (B, K, h, w) paint: (B, 3, H, W) in 0..1. Drop one, and its object goes."""
        decoded = self.decoder(slots, F.normalize(masks + 1e-8, p=1, dim=1))
        # The slots' map stands where the tokens would. We do not round it: between two tokens lies a blend.
        painted = self.vqvae.decoder(decoded) if self.space.startswith("vq") else self.pixel_decoder(decoded)
        if SPACES[self.space] == ["video"]:
            return (painted / 2 + 0.5).clamp(0, 1)
        return painted.repeat(1, 3, 1, 1)[:, :3].sigmoid()  # flow or depth, repeated to fill three false colours


# ================================== the paper ends here ==========================================
# What follows makes minutes of training enough. Each addition has a flag, and `--preset paper` uses none.

# ---- Additions to the losses --------------------------------------------------------------------


def mismatch(masks: Tensor, moving: Tensor) -> Tensor:
    """The Dice loss 1 - 2 |m A| / (|m| + |A|) of every segment with every mask: (B, C, K)."""
    with torch.autocast(masks.device.type, enabled=False):
        overlaps = moving @ masks.mT
        areas = moving.sum(-1)[:, :, None] + masks.sum(-1)[:, None]
        return 1 - 2 * overlaps / (areas + 1)


def motion_loss(masks: Tensor, moving: Tensor, dice: float = 0.0, before: Tensor | None = None) -> Tensor:
    """Eq. 1-2 for masks (B, K, N) and segments (B, C, N), with two additions.

    L_seg is a mean over positions, so to miss a small object costs next to nothing. The `dice` term
    weighs it like a large one. And Eq. 1 matches each frame alone, so slots may swap objects in every
    frame for free. Given the masks of the frame `before`, a segment prefers the slot that was there.
    """
    masks = softened(masks)
    cost = seg_loss(masks, moving)
    if dice:
        cost = cost + dice * mismatch(masks, moving)
    if before is None:
        return matched_loss(cost, moving)
    matched = match(cost + 0.3 * mismatch(before, moving), present=moving.sum(-1) > 0)
    return (cost * matched).sum() / len(cost)


def swap_idle(slots: Tensor, masks: Tensor) -> Tensor:
    """Replace each slot that holds nothing by an idle one from anywhere in the batch.

    An idle slot still reads a little of the frame, and the decoder would let it help to draw some object.
    With that object's own slot left out, a ghost would remain. Swapped, idle slots are of no use to it.
    """
    idle = masks.flatten(3).amax(3).flatten() < 0.25  # (BTK,)
    rows = slots.flatten(0, 2)  # (BTK, D)
    others = torch.multinomial(idle + 1e-6, len(rows), replacement=True)
    return torch.where(idle[:, None], rows[others], rows).view_as(slots)


# ---- Additions to the network -------------------------------------------------------------------


def head_start(model: MoTok) -> None:
    """Start the VQ-VAE's blocks as identities, so that like colours get like tokens, and the perceiver's gaze sharp."""
    for name, layer in model.named_modules():
        if isinstance(layer, Residual) and name.startswith("vqvae"):
            nn.init.zeros_(layer.get_parameter("body.2.1.weight"))  # the scale of the block's last BatchNorm
        if type(layer) is PerceiverDecoder:
            nn.init.constant_(layer.get_parameter("query.0.weight"), 3.0)


def with_shading(slots: Tensor, masks: Tensor, frame: Tensor) -> Tensor:
    """`with_colour`, and in 15 more numbers how that colour changes across the frame, as from sky to grass."""
    colours = F.avg_pool2d(frame * 2 - 1, 4)  # (B, 3, h, w)
    y, x = coordinates(colours.shape[2], colours.shape[3], frame.device).T
    trends = torch.stack([y, x, y * x, y * y - 1 / 3, x * x - 1 / 3], dim=1)  # (N, 5)
    colours = colours.flatten(2).mT  # (B, N, 3)

    # The covariance of each colour with each trend, under each mask.
    weights = F.normalize(masks + 1e-8, p=1, dim=2)
    products = (colours[..., None] * trends[:, None]).flatten(2)  # (B, N, 15)
    expected = ((weights @ colours)[..., None] * (weights @ trends)[:, :, None]).flatten(2)  # (B, K, 15)
    shading = (weights @ products - expected).float()
    slots = with_colour(slots, masks, frame)
    shaded = torch.cat([slots[..., :5], 40 * shading, slots[..., 20:]], dim=2)
    return shaded[..., : slots.shape[2]]  # a small slot has room for only some


class GuidedDecoder(PerceiverDecoder):
    """In minutes, a slot does not learn to carry the outline of one in twenty objects. Here a position
    asks mostly the slot that attended to it: outlines then come from the masks, and colours from the slots."""

    def __init__(self, dim: int, outputs: int, h: int, w: int) -> None:
        super().__init__(dim, outputs, h, w)
        self.shade = nn.Linear(dim, dim)

    def forward(self, slots: Tensor, masks: Tensor) -> Tensor:
        keys, values = self.key_value(self.mix(slots))[:, None].chunk(2, -1)  # (B, 1, K, D) each
        places = self.queries(masks)  # (1, N, D)
        queries = self.query(places).expand(len(slots), 1, -1, -1)  # (B, 1, N, D)
        # Detached, or the masks would bend so as to smuggle the picture past the slots.
        hint = (masks.detach().flatten(2).mT + 1e-6).log()  # (B, N, K)
        x = F.scaled_dot_product_attention(queries, keys, values, attn_mask=hint[:, None].to(keys.dtype))[:, 0]
        x = x * (1 + self.shade(places))  # each position weighs a slot's numbers its own way, or it would be flat
        return self.head(x).mT.unflatten(2, masks.shape[2:])  # (B, E, h, w)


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
        return x, self.pull(x, centres)

    def pull(self, x: Tensor, centres: Tensor) -> Tensor:
        # -|x - centre|^2, less the term |x|^2, which is the same for all slots. The two
        # terms left are large and nearly cancel, so they are taken in float32.
        with torch.autocast(x.device.type, enabled=False):
            centres = centres.float()
            return 2 * centres @ x.mT - centres.square().sum(-1, keepdim=True)

    def move(self, x: Tensor, masks: Tensor, tidying: bool) -> Tensor:
        """Each centre goes to the mean of what its slot now holds: (B, K, 16)."""
        # The masks are detached, since gradients through a chain of these means make training erratic.
        weights = F.normalize(masks.detach() ** (2 if tidying else 1) + 1e-8, p=1, dim=2)
        centres = weights @ x
        if tidying:  # an idle slot stays aside
            centres = centres.masked_fill(masks.sum(-1, keepdim=True) < 1e-4, FAR)
        return centres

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
        x = patches.flatten(2).mT + 0.1 * self.places(patches)  # (B, N, dim); louder places would drown the picture
        return self.norm(self.blocks(x)).mT.unflatten(2, patches.shape[2:])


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


# ---- Settings -----------------------------------------------------------------------------------

Space = Literal["vq", "rgb", "flow", "depth", "flow_depth", "vq_flow"]


@dataclass
class Config:
    """The defaults are the paper's for MOVi-E (Appendix D), to the letter. Each comment is also its flag's help."""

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
    link: bool = False  # a motion mask prefers the slot that was there a frame ago; see motion_loss
    swap_idle: bool = False  # the decoder learns to ignore slots that hold nothing; see swap_idle
    guide: bool = False  # the masks tell the perceiver where to draw each slot; see GuidedDecoder
    head_start: bool = False  # first weights from which drawing is learned sooner; see head_start
    redraw_weight: float = 1.0  # of the slots' redrawing, against the other losses
    token_weight: float = 1.0  # of the half of Eq. 8 that moves the tokens; 0 leaves them free to keep colours apart
    redraw_clips: int = 0  # only so many clips of a batch are redrawn, which saves time; 0 is all
    # Every preset sets these two. The defaults are for checkpoints that were made without them.
    colour: bool = False  # slots are told their mean colour and place; see with_colour
    commitment: float = 1.0  # weight of the last term of Eq. 7; at 1 the slots learn to draw more slowly
    # The paper's Table B:
    backbone: Literal["resnet", "vit"] = "resnet"  # a vit learns from scratch, and ignores --context; see ViT

    def __post_init__(self) -> None:
        if self.height % 4 or self.width % 4 or self.dim % 8:
            raise ValueError("--height and --width must be multiples of 4, and --dim of 8")
        if self.motion == "none" or self.slots == 1:  # then nothing teaches what an object is
            self.background = False
        if self.decoder != "perceiver":
            self.guide = False


INHERITED = "token_dim", "guide", "colour"  # --init_from takes these from its checkpoint, whose weights depend on them


def preset(name: str, data: str) -> Config:
    """`paper` is Appendix D, with 500 epochs as steps. `quick` takes minutes on a CPU, `gpu` an hour.

    On KITTI the paper starts from a TRI-PD run (Section 4.4): pass one as --init_from.
    """
    paper = Config(slots=11 if data in ("movi_a", "movi_b", "movi_c") else 24, colour=True, commitment=0.1)
    if name == "paper":
        driving = replace(paper, slots=45, tokens=128, frames=5, batch_size=8, clip=0.05, motion="files")
        photos = replace(paper, frames=1, motion="none")
        return {
            "tri_pd": replace(driving, height=480, width=968, steps=58_000),
            "kitti": replace(driving, height=368, width=1248, steps=19_000),
            "coco": photos,
            "voc": photos,
        }.get(data, paper)
    if name == "gpu":
        gpu = replace(
            preset("quick", data), channels=32, blocks=2, memory=64, dim=64, token_dim=32, context=2,
            redraw_clips=0, steps=30_000, lr=1e-3, warmup=500,
        )  # fmt: skip
        if data in ("tri_pd", "kitti", "folder", "davis"):  # twice the rows and columns, in smaller batches
            return replace(gpu, height=2 * gpu.height, width=2 * gpu.width, frames=3, batch_size=4)
        return replace(gpu, batch_size=48 // gpu.frames)

    small = replace(
        paper, slots=8, channels=16, blocks=1, memory=32, dim=48, token_dim=8, dice=0.15, height=64, width=64,
        head_start=True, token_weight=0.0,
        frames=2, flip=True, steps=2000, batch_size=8, optimizer="muon", lr=1e-3, warmup=40, schedule="linear",
    )  # fmt: skip
    if data == "shapes":  # plain enough for the paper's own network
        return replace(small, link=True, swap_idle=True, redraw_weight=8.0, refine=64, steps=2200, lr=2e-3)
    quick = replace(small, motion_weight=8.0, centroids=True, guide=True)
    if data.startswith(("movi", "scenes")):  # many small objects, which need the full size
        return replace(
            quick, slots=paper.slots, height=128, width=128, motion="parallax", refine=128, tidy=True,
            background=True, context=2, locality=4.0, cluster_weight=1.2, dice=0.3, redraw_clips=4,
            # Eight frames of eight clips teach more than pairs of frames from four.
            frames=1, forget=True, memory=16, steps=2000, lr=2e-3, weight_decay=0.05,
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


# ---- The model that train.py trains -------------------------------------------------------------


class Model(MoTok):
    """MoTok with the additions that its Config turns on. Under `paper`, their outputs are equal to the last bit."""

    temporal = True  # it trains on clips, and is scored on whole clips

    def __init__(self, config: Config) -> None:
        self.config = c = config
        super().__init__(
            c.slots, c.channels, c.blocks, c.memory, c.dim, c.tokens, c.token_dim, c.height, c.width,
            c.decoder, c.space, c.motion_weight, c.contrast_weight, c.commitment,
        )  # fmt: skip
        self.background = Background(c.dim) if c.background else None
        if c.head_start:
            head_start(self)
        self.needs = sorted({"video", *SPACES[c.space]}) + ([] if c.motion == "none" else ["motion"])
        self.draws_frames = SPACES[c.space] == ["video"]

    def make_resnet(self, channels: int, blocks: int) -> nn.Module:
        if self.config.backbone == "vit":
            return ViT(2 * channels, 4 * blocks, self.config.height // 4, self.config.width // 4)
        layers = resnet(channels, blocks)
        if self.config.context:
            layers.insert(len(layers) - 1, Context(2 * channels, 4 * channels, self.config.context))
        return layers

    def make_decoder(self, name: str, dim: int, outputs: int, h: int, w: int) -> nn.Module:
        # Made here, since a saved optimiser knows the weights by their order, and these precede the decoder's.
        self.centroids = Centroids(dim, self.config.locality) if self.config.centroids else None
        if self.config.guide:
            return GuidedDecoder(dim, outputs, h, w)
        return super().make_decoder(name, dim, outputs, h, w)

    def track(self, video: Tensor, state: Any = None, seen: list[Tensor] | None = None) -> tuple[Tensor, Tensor, Any]:
        """As MoTok's, with the centres of k-means in the state. The list `seen` gets each frame's features."""
        c = self.config
        memory, slots, centres = state or (None, self.first_slots.expand(len(video), -1, -1), None)
        grid = coordinates(video.shape[3] // 4, video.shape[4] // 4, video.device)
        all_slots, all_masks = [], []
        for t, encoded in enumerate(self.encode(video).unbind(1)):
            features, memory = self.recall(encoded, None if c.forget else memory)
            if seen is not None:
                seen.append(features)
            for _ in range(2 if t == 0 and state is None else 1):
                slots = F.layer_norm(self.predictor(slots), slots.shape[-1:])
                slots, masks, centres = self.read(slots, features, grid, centres)
                if c.colour and not c.guide:
                    slots = with_colour(slots, masks, video[:, t])
            # Under --guide the colours are for the decoder alone, and are not handed on to the next frame.
            all_slots.append(with_shading(slots, masks.detach(), video[:, t]) if c.colour and c.guide else slots)
            all_masks.append(masks.unflatten(2, encoded.shape[2:]))
        return torch.stack(all_slots, 1), torch.stack(all_masks, 1), (memory, slots, centres)

    def read(self, slots: Tensor, features: Tensor, grid: Tensor, centres: Any) -> tuple[Tensor, Tensor, Any]:
        """Slot attention, with the pull of --centroids and the ground of --background added to its logits."""
        if self.centroids is None and self.background is None:
            slots, masks = self.slot_attention(slots, features)
            return slots, masks, None

        B, K, _ = slots.shape
        tidying = self.config.tidy and self.background is not None and not self.training
        foreground = features.new_ones(B, 1, len(grid)) if self.background is None else self.background(features)
        bias = features.new_zeros(B, K, len(grid))
        if self.centroids is not None:
            embedded = self.centroids.embedding(features, grid)
            if centres is None:  # seeds go where an object surely is
                centres = self.centroids.seeds(embedded, K, among=foreground[:, 0].detach() ** 8)
            elif tidying:
                centres = self.centroids.tidy(embedded, centres, foreground)
            bias = self.centroids.pull(embedded, centres)
        if self.background is not None:
            bias = with_background(foreground.detach(), bias).clamp(min=1e-20).log()

        slots, masks = self.slot_attention(slots, features, bias)

        if self.background is not None:  # the slots say whose a position is, but not whether it is ground
            masks = with_background(foreground, masks.clamp(min=1e-20).log())
        if self.centroids is not None:
            centres = self.centroids.move(embedded, masks, tidying)
        return slots, masks, centres

    def redraw_loss(self, decoded: Tensor, z_q: Tensor) -> Tensor:
        return pull_together(z_q, decoded, self.config.token_weight)

    def forward(self, batch: dict[str, Tensor], state: Any = None) -> dict[str, Any]:
        c = self.config
        seen: list[Tensor] = []
        slots, masks, state = self.track(batch["video"], state, seen)
        out = {"slots": slots, "masks": masks, "state": state}
        if any(name not in batch for name in SPACES[c.space]):
            return out  # finding objects takes frames alone, whatever the model was taught to redraw

        some = slice(c.redraw_clips if c.redraw_clips and self.training else None)
        if c.swap_idle and self.training:
            slots = swap_idle(slots, masks)
        out |= self.reconstruct(slots[some], masks[some], {name: x[some] for name, x in batch.items()})
        losses = out["losses"]  # a term that you add here is added to the loss, and logged, under its name
        if "motion" in batch:
            moving = segments(batch["motion"].flatten(0, 1), count=self.most_segments)  # (BT, C, N)
            taught = masks.flatten(3)[:, :, int(c.background) :]  # (B, T, K, N); slot 0 may be kept for the ground
            before = None
            if c.link:  # the first frame has only itself to go by
                before = torch.cat([taught[:, :1], taught[:, :-1]], dim=1).detach().flatten(0, 1)
            losses["motion"] = motion_loss(taught.flatten(0, 1), moving, c.dice, before)
            losses |= self.added_losses(torch.stack(seen, 1).flatten(0, 1), masks.flatten(0, 1), moving)

        weights = {"motion": c.motion_weight, "contrast": c.contrast_weight, "redraw": c.redraw_weight}
        weights |= {"background": c.motion_weight, "clusters": c.cluster_weight}
        return out | {"loss": sum(weights.get(name, 1.0) * term for name, term in losses.items())}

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


# ---- Lesser departures from the paper -----------------------------------------------------------
# Where the authors' code adds to the paper or differs from it, this file follows the code in these:
#   - A position code, a LayerNorm and an MLP stand between the ConvGRU and the slots.
#   - A slot takes in what it read through a GRU cell and an MLP. The first frame is read twice.
#   - The norms of Eq. 7-9 are mean squares, and the cross-entropy of Eq. 2 is a mean over positions.
#     Eq. 9 is thus a mean over M x M numbers, and far weaker than the paper's norm of them would be.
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

if __name__ == "__main__":
    model = Model(preset("quick", "toy"))
    out = model({"video": torch.rand(2, 3, 3, 64, 64), "motion": torch.randint(4, (2, 3, 64, 64))})
    out["loss"].backward()
    for name in ("slots", "masks", "tokens", "reconstruction"):
        print(name, tuple(out[name].shape))
    print({name: round(term.item(), 4) for name, term in out["losses"].items()})
