"""The Gymnasium views of a world, and a randomized trial on any environment."""
