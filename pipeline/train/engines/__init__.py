"""What turns gradients into updates: plain PyTorch, DeepSpeed ZeRO or XLA."""
