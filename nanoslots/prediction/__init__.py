"""A trained model at work on photos and clips."""
