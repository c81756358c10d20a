"""From a world's definition to the tables that the kernel reads."""
