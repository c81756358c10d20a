"""The effect of one review, on the episode's outcome (`distal`) or on its own row's result (`proximal`)."""
