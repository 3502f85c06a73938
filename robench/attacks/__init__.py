"""Adversarial attacks: the presets, the torchattacks adapter, and attacks that adapt to a model."""
