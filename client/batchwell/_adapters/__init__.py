"""Code shared by the adapters for Trainer, TRL and Lightning, and by the helpers for plain PyTorch."""
