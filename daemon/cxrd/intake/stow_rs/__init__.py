"""Receives instances by STOW-RS. Its modules need the `http` extra, so only the HTTP server imports them."""
