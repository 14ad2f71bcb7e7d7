"""The methods that MoTok and DINOSAUR are compared with, one file each. docs/results.md has their table."""
