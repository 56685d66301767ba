"""Built-in data types (tables, images and texts), and splits. No module here knows of trials."""
