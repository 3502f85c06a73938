"""Adversarial attacks. They propose images, and score nothing."""
