"""A mean and its cluster-robust error, kept as running totals."""

import math
from dataclasses import dataclass, replace

from ope.inference.estimate import Estimate, degrees


@dataclass
class RunningMean:
    """Totals from which the mean of any number of values is estimated in constant time.

    Attributes:
        count: The number of values.
        total: Their sum.
        squares: The sum of their squares.
        lowest: The least value that was ever added.
        highest: The greatest.
        clusters: The number of clusters that have a value.
        cluster_squares: The sum over clusters of their total, squared.
        cluster_products: The sum over clusters of their total times their size.
        size_squares: The sum over clusters of their size, squared.
    """

    count: int = 0
    total: float = 0.0
    squares: float = 0.0
    lowest: float = math.inf
    highest: float = -math.inf
    clusters: int = 0
    cluster_squares: float = 0.0
    cluster_products: float = 0.0
    size_squares: int = 0

    def add(self, value: float, sign: int, size: int, total: float) -> None:
        """Add a value, or take it back if `sign` is -1. `size` and `total` are its cluster's, after that change."""
        old_size, old_total = size - sign, total - sign * value
        self.count += sign
        self.total += sign * value
        self.squares += sign * value**2
        self.lowest, self.highest = min(self.lowest, value), max(self.highest, value)
        self.clusters += int(size > 0) - int(old_size > 0)
        self.cluster_squares += total**2 - old_total**2
        self.cluster_products += total * size - old_total * old_size
        self.size_squares += size**2 - old_size**2

    def estimate(self, extra: int = 0, value: float = 0.0) -> Estimate:
        """Return the mean, with `extra` further values of `value`, each in a cluster of its own.

        The variance has the usual factor of G / (G - 1) for G clusters. With one cluster, each value is its own.
        """
        own = self
        if self.clusters < 2:
            own = replace(self, clusters=self.count, size_squares=self.count)
            own.cluster_squares, own.cluster_products = self.squares, self.total
        count, clusters, size_squares = own.count + extra, own.clusters + extra, own.size_squares + extra
        mean = (own.total + extra * value) / count
        if clusters < 2:
            return Estimate(mean, math.nan, 0)
        deviations = own.cluster_squares - 2 * mean * own.cluster_products + mean**2 * own.size_squares
        deviations = max(deviations, 0.0) + extra * (value - mean) ** 2
        se = math.sqrt(deviations * clusters / (clusters - 1)) / count
        return Estimate(mean, se, degrees(count**2 / size_squares))
