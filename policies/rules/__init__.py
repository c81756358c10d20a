"""The rule language. Text is parsed into a tree of conditions, which is then applied to features."""
