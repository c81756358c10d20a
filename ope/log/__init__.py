"""The log: its columns, its one validation pass, and how it is stored."""
