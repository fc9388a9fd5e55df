"""The solvers that fit a linear head to frozen features. They need only NumPy and SciPy."""
