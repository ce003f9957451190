"""Makes saved tensors smaller, by packing them without loss or rounding them within a tolerance."""
