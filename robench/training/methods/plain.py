"""Cross-entropy on the images as they are augmented."""

from robench.training.method import METHODS, Method

METHODS.add(Method(""))
