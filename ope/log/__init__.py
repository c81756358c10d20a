"""The log: what its columns mean, and how it is read, validated and stored."""
