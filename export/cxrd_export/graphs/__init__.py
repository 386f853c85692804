"""Write a bundle's ONNX graphs. Those that run for each study are built node by node from the PyTorch weights."""
