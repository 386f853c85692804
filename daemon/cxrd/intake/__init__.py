"""Receives films and dictations. Intake only stores and records them; it never decodes pixel data."""
