"""Load each family of weights into PyTorch, rejecting missing and unexpected keys."""
