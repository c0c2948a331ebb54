"""Support tables: their rules, their file formats, and the built-in ones."""
