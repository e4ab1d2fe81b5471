"""Linear algebra and special functions on arrays. They know nothing of kernels."""
