"""Running worlds, to get logged trials (`trials`), or rollouts and true values (`truth`, `effects`).

All of them split their episodes into chunks, and play each chunk as one `batch.Batch`. For small worlds, `exact`
enumerates every path instead, and `best` finds the optimal router.
"""
