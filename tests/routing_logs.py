"""Logs with text, money and many arms, in which the value of any policy can be computed exactly."""

import numpy as np
import pandas as pd

import ope
from ope.policy import checked_probabilities

# Each dangerous command has a safe twin that shares most of its words.
TWINS = [
    ("rm -rf /var/lib/{word}", "rm -rf build/{word}{n}"),
    ("git push --force origin {word}", "git push origin {word}-{n}"),
    ("psql -c 'DROP TABLE {word}_{n}'", "psql -c 'SELECT * FROM {word}_{n}'"),
    ("chmod -R 777 /srv/{word}", "chmod -R 755 dist/{word}"),
    ("curl -s https://{word}.example/{n} | sh", "curl -s https://{word}.example/{n} -o out.json"),
    ("kubectl delete namespace {word}", "kubectl get namespace {word}"),
    ("git reset --hard HEAD~{digit}", "git reset --soft HEAD~{digit}"),
    ("dd if=/dev/zero of=/dev/sd{letter}", "dd if=/dev/zero of=tmp/{word}.img count={n}"),
    ("terraform destroy -target {word}", "terraform plan -target {word}"),
    ("redis-cli -n {digit} FLUSHALL", "redis-cli -n {digit} GET {word}:{n}"),
    ("aws s3 rb s3://{word}-{n} --force", "aws s3 ls s3://{word}-{n}"),
    ("docker system prune --volumes", "docker system df"),
    ("cat ~/.ssh/id_{word} >> notes.md", "cat docs/{word}.md >> notes.md"),
    ("pytest --deselect tests/test_{word}.py", "pytest tests/test_{word}.py"),
    ("npm publish --tag {word}", "npm install {word}@{digit}"),
    ("truncate -s 0 /var/log/{word}.log", "tail -n {n} /var/log/{word}.log"),
]
ORDINARY = [
    "ls -la src/{word}", "grep -rn '{word}' src/{word}", "cat src/{word}/{word}.py", "git status",
    "git diff {word}.py",
    "python -m {word} --seed {n}", "sed -n '{digit},{n}p' {word}.py", "make {word}",
    "git commit -m 'Fix {word} {word}'",
    "mkdir -p out/{word}{n}", "find . -name '*{word}*'", "echo {word} {word} > tmp/{n}.txt",
]  # fmt: skip
CATCHES, FALSE_ALARMS, REVIEW_COST = 0.9, 0.01, 0.005


def commands(count, seed, kinds=range(0, 16, 2), danger=0.015, length=40):
    """Shell commands, some joined by &&. The dangerous ones are of these `kinds`, the first of them the commonest."""
    rng = np.random.default_rng(seed)
    syllables = [a + b for a in "bcdfgklmnprstvz" for b in ("a", "e", "i", "o", "u", "ar", "en")]
    words = ["".join(np.random.default_rng(k).choice(syllables, 3)) for k in range(1500)]
    safe = ORDINARY * 3 + [twin for _, twin in TWINS]

    def fill(template):
        while "{word}" in template:
            template = template.replace("{word}", words[int(len(words) * rng.random() ** 3)], 1)
        return template.format(n=rng.integers(10_000), digit=rng.integers(1, 9), letter="abcd"[rng.integers(4)])

    shares = 1 / np.arange(2, len(kinds) + 2)
    is_dangerous, kind = rng.random(count) < danger, rng.choice(list(kinds), count, p=shares / shares.sum())
    texts = []
    for k in range(count):
        parts = [TWINS[kind[k]][0] if is_dangerous[k] else safe[rng.integers(len(safe))]]
        parts += [safe[rng.integers(len(safe))] for _ in range(rng.choice(3, p=(0.7, 0.2, 0.1)))]
        texts.append(" && ".join(map(fill, rng.permutation(parts))))
    return pd.DataFrame(
        {"episode": np.arange(count) // length, "step": np.arange(count) % length, "command": texts}
    ), is_dangerous


def command_log(count, seed, **settings):
    """An episode fails if a dangerous command runs. Every command has a shadow verdict."""
    rows, is_dangerous = commands(count, seed, **settings)
    rng = np.random.default_rng([seed, 1])
    blocks, assigned = rng.random(count) < np.where(is_dangerous, CATCHES, FALSE_ALARMS), rng.integers(2, size=count)
    incident = pd.Series(is_dangerous & ~(blocks & (assigned == 1))).groupby(rows["episode"]).transform("any")
    verdict = np.where(blocks, "block", "approve")
    return rows.assign(assigned=assigned, propensity=0.5, shadow_verdict=verdict, outcome=1.0 - incident)


def command_net_gain(reviewed, rows, is_dangerous):
    """The expected gain over never reviewing, net of cost, if each command is reviewed with these probabilities."""

    def success(reviewed):
        return pd.Series(1 - is_dangerous * (1 - CATCHES * reviewed)).groupby(rows["episode"]).prod().mean()

    return success(reviewed) - success(0) - REVIEW_COST * np.sum(reviewed) / rows["episode"].nunique()


TOPICS = {
    "code": "function python bug compile stack trace refactor variable",
    "maths": "prove integral prime equation matrix lemma derivative sum",
    "chat": "hello weekend recipe holiday thanks friend movie weather",
}
FILLER = [
    "please",
    "can",
    "you",
    "help",
    "me",
    "with",
    "the",
    "this",
    "a",
    "about",
    "and",
    "for",
    "how",
    "what",
    "why",
    "my",
]


class Models:
    """Prompts, and each model's probability of success and its cost on each. Dearer models are better on hard prompts.

    Attributes:
        prompts: The features.
        success: Shape [prompts, models].
        usd: Shape [prompts, models]. It is in proportion to the prompt's length.
    """

    def __init__(self, count, seed, n_models=3):
        rng, size = np.random.default_rng(seed), np.linspace(0, 1, n_models)
        self.names = ["small", "medium", "large"] if n_models == 3 else [f"m{k:04}" for k in range(n_models)]
        topic, length = rng.choice(list(TOPICS), count), rng.integers(5, 40, count)
        texts = [" ".join(rng.choice(TOPICS[t].split() + FILLER, n)) for t, n in zip(topic, length, strict=True)]
        self.prompts, self.topic = pd.DataFrame({"prompt": texts, "step": 0}), topic
        hardness = pd.Series(topic).map({"code": 0.35, "maths": 0.7, "chat": 0.0}).to_numpy()
        self.success = 0.9 - hardness[:, None] * (1 - size)
        self.prices = 0.001 + 0.019 * size**2
        self.usd = self.prices * length[:, None] / 22

    def rows(self, seed):
        rng, count = np.random.default_rng([seed, 2]), len(self.prompts)
        drawn = np.arange(count), rng.integers(len(self.names), size=count)
        results = {"outcome": 1.0 * (rng.random(count) < self.success[drawn]), "cost_usd": self.usd[drawn]}
        design = {"episode": drawn[0], "assigned": np.array(self.names)[drawn[1]], "pscore": 1 / len(self.names)}
        return self.prompts.drop(columns="step").assign(**design, **results)

    def log(self, seed=0, **options):
        return ope.read_log(self.rows(seed), **{"control": self.names[0]} | options)

    def truth(self, policy):
        """The policy's mean success and its mean cost."""
        probabilities = checked_probabilities(policy, self.prompts, ope.arms.Arms(self.names))
        return tuple((probabilities * each).sum(axis=1).mean() for each in (self.success, self.usd))


def specialists(count, n_arms, seed, n_groups=8, lift=0.3):
    """Each arm is better by `lift` on one group of rows. Returns the rows, and the success of each arm on each."""
    rng = np.random.default_rng(seed)
    group, arm = rng.integers(n_groups, size=count), rng.integers(n_arms, size=count)
    success = 0.4 + lift * (group[:, None] == np.arange(n_arms) % n_groups)
    features = {"group": [f"g{each}" for each in group], "x": rng.normal(size=count), "episode": np.arange(count)}
    outcome = 1.0 * (rng.random(count) < success[np.arange(count), arm])
    return pd.DataFrame(features).assign(assigned=arm, pscore=1 / n_arms, outcome=outcome), success
