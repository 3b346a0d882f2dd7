"""The loader that PyTorch, Keras and JAX share."""
