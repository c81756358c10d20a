"""The one compiled kernel that steps every world."""
