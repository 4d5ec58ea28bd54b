"""`load`, `Library` and the op functions. What lies below is imported when first needed."""
