"""The worst case under one threat model, and whether attacks on a model can be trusted."""
