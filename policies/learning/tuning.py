"""Every constant that tunes a learner. A saved router records the values that it was trained with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LearnerTuning:
    """The constants. A `_z` is in standard errors, and a `_prior` in standard deviations of the pseudo-outcomes."""

    # Cross-fitting and features
    folds: int = 3
    min_episodes: int = 40  # the fewest randomized episodes with an outcome that training needs
    min_clusters: int = 9  # with fewer, folds keep blocks whole, but not clusters
    min_importance: float = 0.02  # an unseen value in a feature this important rules out optional reviews

    # Text, and many arms
    max_score_sds: float = 8.0  # a text score is scaled so that none is further than this from the mean
    topics: int = 24  # with many arms, the singular vectors of the text that are also inputs
    max_arm_features: int = 8
    max_categories: int = 5000  # with more values, a feature has no separate effect for each arm
    max_components: int = 32  # with many arms, the principal components of their gains that LightGBM fits,
    explained_variance: float = 0.995  # or fewer, if those explain this share

    # Pseudo-outcomes and policy iteration
    max_proximals: int = 3  # proximal results that are used as auxiliary predictors
    max_verdict_kinds: int = 5
    max_interactions: int = 600  # with more (column, treatment) pairs, the arms are treated as many
    feature_prior: float = 0.03
    auxiliary_prior: float = 0.09
    trace: float = 0.5  # lambda: how far rows are reweighted towards the states that the router would reach
    max_weight: float = 5.0
    improvement_z: float = 2.5  # the evidence that a round of policy iteration needs

    # Smoothing
    smoothing_folds: int = 4
    evidence_rounds: int = 8
    smoothing_rounds: tuple[int, ...] = (0, 2, 4, 7, 11, 16)  # the numbers of boosting rounds that are compared
    smoothing_rate: float = 0.25
    rows_for_two_folds: int = 5000  # with more rows, the trees use two folds
    many_rows: int = 50_000  # with more rows, those numbers are four times as large
    max_products: int = 6  # products of two features that screening may add
    product_z: float = 4.2
    product_prior: float = 0.1
    unexpected_objection_rate: float = 0.1  # of the mean fitted objection rate on the calls that were objected to
    unexpected_objection_z: float = 2.0  # with less evidence, the effect of objections below that rate is taken as 0

    # Boosted trees
    max_boosting_cells: int = 20_000  # with more distinct rows, the ordinary ones are sampled
    learning_rate: float = 0.13
    leaves: tuple[int, int] = (6, 40)  # the range; the number grows with the square root of the rows
    router_rounds: tuple[int, int] = (20, 90)  # the range, for the "lightgbm" learner
    quick_rounds: tuple[int, int] = (10, 30)  # the same, for a target with little noise
    cell_rounds: int = 600_000  # within those ranges, the rounds are this over the number of distinct rows
    max_learning_rate: float = 0.4  # with fewer rounds, the rate rises, up to this
    min_rows_per_leaf: int = 10
    min_rows_per_noisy_leaf: int = 40  # in smoothing
    leaf_penalty: float = 10.0
    histogram_bins: int = 63

    # The "tree" learner
    max_splits: tuple[int, ...] = (2000, 500, 100)  # at depths 1, 2 and 3; the search costs splits ** depth
    cuts: tuple[int, ...] = (39, 19, 9, 4)  # per numeric feature; the first that fits within `max_splits` is used
    min_informative_rows: int = 5  # rows on which a treatment could have mattered; with verdicts, objections
    split_penalty: float = 0.002  # as a share of the total absolute gain
    phrase_penalty: float = 0.5  # for each further phrase in a split, as a share of that
    max_phrases: int = 24  # in one split
    single_phrases: int = 3  # this many of the best are also splits by themselves
    list_lengths: int = 12  # the lists of a wide feature's best values that are tried

    # Networks. A stage is a fixed number of optimizer steps, and its learning rate falls linearly from stage to stage.
    width: int = 24
    batch_rows: int = 512
    weight_decay: float = 0.05
    steps_per_stage: int = 40
    smoothed_schedule: tuple[float, float, int] = (0.015, 0.001, 8)  # first rate, last rate, stages
    raw_schedule: tuple[float, float, int] = (0.008, 0.001, 30)
    patience: int = 4  # stages without an improvement
    validation_z: float = 2.0
    max_validation_rows: int = 50_000

    # Budgets and caps
    budget_corrections: int = 4
    budget_tolerance: float = 0.05  # a router may overshoot its budget by this share
    budget_z: float = 1.645  # the margin that keeps a larger overshoot to one time in twenty
    cap_attempts: int = 10
    first_multiplier: float = 0.25  # the Lagrange multiplier of a cap, when it is first broken
    multiplier_growth: float = 2.0
    harm_budget_factor: float = 0.6  # the share of its reviews that a router keeps after breaking `most_harm`


LEARNING = LearnerTuning()
