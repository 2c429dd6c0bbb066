"""PyTorch's NNAPI models and their archives, read without torch."""
