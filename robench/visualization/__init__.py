"""The pictures of `robench visualize`, which need a model as well as results."""
