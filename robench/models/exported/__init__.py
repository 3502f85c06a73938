"""Model files that hold the graph as well as the weights: ONNX and torch.export's .pt2. No code in them is run.

An ONNX file is scored by onnxruntime as it is. Its gradients come from a copy converted by `onnx2torch`, if that copy's
logits match, and a quantised file has none. A `.pt2` file runs as its graph in torch. `torch.export.load` can run code,
so robench reads the graph and the weights itself, and refuses an archive with pickled objects or compiled code.

The size, the channels, the layout (NCHW, NHWC or a flat square of grey pixels) and float or uint8 are read from the
file, or found by running it if no axis is fixed. For a dynamic size the images decide, or `input_size`. A fixed batch
size and external weight files, also behind links, are handled. Logits, probabilities and their logarithms are told by
their values, and gradients come from before a final softmax. One of several outputs can be named, as in
`net.onnx#scores`. Channels are RGB unless `channel_order` says otherwise, and robench asks where the means are Caffe's.
"""
