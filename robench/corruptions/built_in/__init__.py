"""The 15 standard corruptions. Each module here adds its own to the registry.

The constants are those of the generators of ImageNet-C, CIFAR-10-C and Tiny-ImageNet-C, unless a comment says
otherwise. Pixel values run from 0 to 255. In-place operations are used where they save a pass over memory.
"""
