"""The training code that the image examples share."""
