"""Evaluation of the scorer on labelled films."""
