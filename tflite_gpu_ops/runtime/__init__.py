"""Binds steps to kernels, replays them, and wraps that in a torch module."""
