"""The audit, the radius and certificates, as functions of a model and tensors. Nothing here knows of files."""
