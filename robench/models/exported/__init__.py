"""Model files that hold the graph as well as the weights: ONNX and torch.export's .pt2. No code in them is run."""
