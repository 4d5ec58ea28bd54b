__version__ = "0.1.0"

# Of the JSON that a built library carries: its schema and its build stamp.
MANIFEST_FORMAT = 1
