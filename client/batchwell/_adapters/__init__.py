"""What the adapters for Trainer, TRL and Lightning and the helpers for plain PyTorch share."""
