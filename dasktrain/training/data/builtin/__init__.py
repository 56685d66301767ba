"""The built-in data types: tables, images and text."""
