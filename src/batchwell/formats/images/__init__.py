"""Image files, with the folders, tables and lists that label them."""
