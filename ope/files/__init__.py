"""File input and output: reading tables as people save them, and writing atomically."""
