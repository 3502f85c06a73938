"""Training: recipes, augmentation, the loop, and methods such as adversarial training."""
