"""Text or JSON in, one checked and immutable model out. Knows no C++ and no framework."""
