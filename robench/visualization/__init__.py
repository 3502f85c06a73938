"""The pictures of `robench visualize`, which need a model as well as results.

Each takes image files, or else up to 16 images of the data set.

- `perturbations` is for any model. Its attacks move away from the model's own prediction, so the images need no labels.
- `failures` shows images that were right before a condition and wrong after it, with both predictions. It uses the
  settings that were last measured, and otherwise the defaults and severity 3. An attack is run again for the picture,
  so its random start is another.
- `attention` is for timm's vision transformers and FDT. It is attention rollout (Abnar and Zuidema, 2020): how much
  each patch flows into the class token, with the heads averaged. In FDT, a token that a block skips passes through
  unchanged, and the mixing between neighbouring tokens is left out.
- `inversion` is for any timm model and FDT. It rebuilds an image from the class token or the pooled features, by
  fitting a small hourglass network (Deep Image Prior). It follows Figure 7 of the FDT paper, which does not specify its
  generator.
- `fixations` shows each FDT block's likeliest patch in order, and the share of blocks that fixate each patch. These are
  that paper's Figure 9 and, for one image, Figure 1.
- `difficulty` shows the images on which FDT spends the least and the most compute, as in its Figure 8.
"""
