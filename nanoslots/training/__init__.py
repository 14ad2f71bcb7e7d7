"""What the package adds to a run of train.py: flags, its folder, its log, resuming, and several processes."""
