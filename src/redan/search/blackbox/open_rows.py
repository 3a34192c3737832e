"""A second attack, by sampling and gradient steps, on the rows that a search with proofs leaves open."""

import numpy as np

from redan.core.arrays import Matrix
from redan.search.blackbox.numeric import SamplingSearch
from redan.search.problem import EvasionCollector, Findings, Problem, Search


class SampledWhereOpen:
    """For strongly curved networks, such as autoencoders, whose relaxations point away from evasions."""

    elastic = False

    def __init__(self, problem: Problem, first: Search) -> None:
        self.problem, self.first, self.sampling = problem, first, SamplingSearch(problem)
        self.name, self.batch = first.name, self.sampling.batch

    def __call__(self, X: Matrix) -> Findings:
        collector = EvasionCollector(self.problem, X)
        lower = collector.run(self.first, np.arange(X.shape[0])).copy()
        rows = np.flatnonzero((lower <= self.problem.budget) & (collector.upper > self.problem.budget))
        lower[rows] = np.maximum(lower[rows], collector.run(self.sampling, rows))
        return Findings(lower, collector.proposals())
