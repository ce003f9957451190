"""The `superneurons` command."""
