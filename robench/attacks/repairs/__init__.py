"""Gradients for a model that hides its own (Athalye, Carlini and Wagner, 2018). A repair proposes, and never scores."""
