"""Surrogates: gradients for a model that hides its own (Athalye, Carlini and Wagner, 2018).

A surrogate only proposes images. The real model scores them, so a bad surrogate costs time and never correctness.
"""
