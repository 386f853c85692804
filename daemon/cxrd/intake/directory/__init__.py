"""Finds input files in directories."""
