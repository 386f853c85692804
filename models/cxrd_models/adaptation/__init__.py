"""Fitting a scorer to a site's labelled films, without PyTorch."""
