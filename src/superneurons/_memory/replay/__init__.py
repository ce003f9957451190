"""Records ops, and runs them again to rebuild what was dropped."""
