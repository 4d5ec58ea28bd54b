"""The native registry and call path (libopweld), and its Python binding."""
