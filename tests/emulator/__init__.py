"""Imaginary A100s for the real CUDA build of PyTorch. See docs/emulator.md."""
