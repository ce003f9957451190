"""Makes every change to PyTorch, and undoes it."""
