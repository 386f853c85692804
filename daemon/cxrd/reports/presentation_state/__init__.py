"""The Grayscale Softcopy Presentation State report (`gsps`)."""
