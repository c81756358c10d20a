"""Benchmarks estimators against known truth, over a grid of scenarios that run from easy to hard."""

from stepin.bench.results import Benchmark
from stepin.bench.running import run

__all__ = ["Benchmark", "run"]
