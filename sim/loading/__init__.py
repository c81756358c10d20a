"""From a name, a file or a set of options to a World."""
