"""Sparse autoencoders: training, quality, feature statistics and publishing."""
