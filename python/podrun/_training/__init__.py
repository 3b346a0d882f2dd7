"""What the adapters for PyTorch, Keras and JAX share."""
