"""The methods that MoTok and DINOSAUR are compared with, one in each file. Their scores are in docs/results.md."""
