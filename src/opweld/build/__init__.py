"""Turns a project into a library: finding its files, compiling them, and caching the result."""
