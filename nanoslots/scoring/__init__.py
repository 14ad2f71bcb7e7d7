"""The papers' protocols: which samples are scored, at what size, and beside which baselines."""
