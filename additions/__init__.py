"""What is ours: the additions that make minutes of training enough for each paper, and a model that joins both."""
