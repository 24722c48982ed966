"""The training code that the image examples share. The GPT example uses its launch and output."""
