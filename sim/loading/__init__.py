"""Loading a `World` from a name, a file or a list of options. Start at `specs.load_world`."""
