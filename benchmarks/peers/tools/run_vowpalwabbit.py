import re

import numpy as np
import vowpalwabbit
from protocol import serve


def rewards(rows):
    """A contextual bandit with action-dependent features, on words and pairs of words, in one pass."""
    n_arms = int(rows["n_arms"])
    learner = vowpalwabbit.Workspace("--cb_adf -q pa --ngram p2 -b 24 --quiet")

    def lines(text, drawn=None, reward=0.0):
        words = re.findall(r"\w+", text.lower())
        labels = [f"0:{-reward}:{1 / n_arms} " if arm == drawn else "" for arm in range(n_arms)]
        return [f"shared |p {' '.join(words)}", *(f"{label}|a arm{arm}" for arm, label in enumerate(labels))]

    for text, arm, reward in zip(rows["text"], rows["arm"], rows["y"] - rows["y"].mean(), strict=True):
        learner.learn(lines(text, arm, reward))
    return [(-np.array(learner.predict(lines(text)))).tolist() for text in rows["test_text"]]


serve(rewards)
