"""Ways to look inside a trained model. No model file knows of them."""
