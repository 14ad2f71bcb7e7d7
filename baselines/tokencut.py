"""TokenCut (Wang et al., CVPR 2022, arXiv 2202.11539): one object in a photo, by a normalised cut.

The patches are a graph, with an edge between any two that are alike. The cut that breaks the fewest edges, for
the size of its two sides, parts an object from its background. It reads the same keys as lost.py.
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
