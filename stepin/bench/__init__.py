"""Estimators against known truth, over a grid of difficulties."""

from stepin.bench.results import Benchmark
from stepin.bench.running import run

__all__ = ["Benchmark", "run"]
