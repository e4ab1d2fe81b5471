"""The file format, below the classes that state their own stored forms in it."""
