"""Photos, videos, masks and folders as people have them, and the files that predict.py writes."""
