"""The Secondary Capture report (`picture`): its image and its attributes."""
