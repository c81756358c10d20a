"""Training a router from a log. `training.train` is the place to start reading."""
