"""The rule language: text to a tree of conditions, and that tree applied to features."""
