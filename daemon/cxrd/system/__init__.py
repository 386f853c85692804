"""Logging, task loops, files, progress output and systemd notification."""
