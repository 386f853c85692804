"""Evaluation of a bundle on labelled data."""
