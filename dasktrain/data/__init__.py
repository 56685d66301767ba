"""Built-in data (tables, images and texts), splits and folds. Nothing here knows about trials."""
