"""Plain training: cross-entropy on the augmented images."""

from robench.training.method import METHODS, Method

METHODS.add(Method(""))
