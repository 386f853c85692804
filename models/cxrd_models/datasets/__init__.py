"""Labelled films and reports, for adaptation and evaluation."""
