"""Surrogates: gradients for a model that hides its own (Athalye, Carlini and Wagner, 2018).

A surrogate only proposes images. The real model scores them, so a bad surrogate costs time and never correctness.

For a model from a user's own code, the audit tries these on 24 images, and follows up to three that find smaller
perturbations than the model's own gradient does:

- Smooth derivatives at three widths, with every value unchanged: for rounding, thresholds, steep sigmoids, casts,
  `detach`, or a step in NumPy.
- The identity for all before the first layer (BPDA): for any preprocessing without a useful gradient.
- Finite differences for all before the first layer: for codecs, denoisers and quantisers, also outside torch.
- The logits before the first step that squashes or sorts them, alone or with those: for softmax, one-hot outputs, and
  scores that are reshaped to mislead.
- The scores behind the first hard choice for a whole image: for routers and mixtures of experts.
- Each module inside that leads from images to logits, and their mean: for purification, optimisation at test time, and
  voting.
- The gradient averaged over noise, at two widths: for any other rough model.

Where one is needed, the search and the random search run for longer. None can see into TorchScript.
"""
