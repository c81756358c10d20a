"""Running worlds, to get logged trials (`trials`), outcomes alone (`rollouts`) or true values (`truth`, `effects`).

All of them split their episodes into chunks (`chunks`), and play each chunk as one `batch.Batch`.
"""
