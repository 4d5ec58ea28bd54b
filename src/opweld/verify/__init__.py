"""Testing, timing and tuning the kernels of a project."""
