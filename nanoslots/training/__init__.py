"""What the package adds to a run of train.py: more flags and pictures, several seeds, and several processes."""
