"""TokenCut (Wang et al., CVPR 2022, arXiv 2202.11539): find one object in a photo, with a normalised cut.

Treat the patches as the nodes of a graph, with an edge between any two similar patches. A cut splits the graph
into two sides. The normalised cut is the one that breaks the fewest edges, relative to the size of the two sides.
This cut separates an object from the background. Patches are compared by the same ViT keys as in lost.py.
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.linalg import eigh
from torch import Tensor

from baselines.lost import piece_with


def find(features: Tensor, tau: float = 0.2) -> np.ndarray:
    """Keys (h, w, E) give the object's mask (h, w)."""
    f = F.normalize(features.flatten(0, 1), dim=1)
    edges = np.where(f @ f.T > tau, 1.0, 1e-5)  # A: (N, N). Never quite 0, so that the graph is in one piece
    degrees = np.diag(edges.sum(axis=1))  # D

    # The best cut is too hard to find. With real numbers for "this side" and "that side", it is the
    # eigenvector y of (D - A) y = lambda D y that has the second smallest lambda (Shi and Malik 2000).
    _, vectors = eigh(degrees - edges, degrees, subset_by_index=[1, 1])
    y = torch.from_numpy(vectors[:, 0])
    side = y > y.mean()

    # The object is the side with fewer edges, and there y is farther from 0.
    seed = int(y.abs().argmax())
    return piece_with(seed, (side == side[seed]).view(features.shape[:2]))
