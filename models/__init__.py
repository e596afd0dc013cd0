"""The model zoo, in plain PyTorch. `models.zoo` is the way in."""
