"""Bayesian linear regression on named features, whose weights all start as standard normal."""

import math
from collections.abc import Hashable
from statistics import NormalDist

import numpy

Features = dict[Hashable, float]
NORMAL = NormalDist()


class BayesianLinearModel:
    """A normal distribution over the weights, which each observation narrows."""

    def __init__(self) -> None:
        self._indices: dict[Hashable, int] = {}
        self._mean = numpy.zeros(0)
        self._covariance = numpy.zeros((0, 0))

    def _vector(self, features: Features) -> tuple[numpy.ndarray, float]:
        """The known features as a vector, and the variance from those that nothing has been learned about."""
        vector = numpy.zeros(len(self._indices))
        unseen = 0.0
        for name, value in features.items():
            if (index := self._indices.get(name)) is None:
                unseen += value * value
            else:
                vector[index] = value
        return vector, unseen

    def at(self, features: Features) -> tuple[float, float]:
        """The mean and the standard deviation."""
        vector, unseen = self._vector(features)
        return float(vector @ self._mean), math.sqrt(max(float(vector @ self._covariance @ vector), 0) + unseen)

    def learn(self, features: Features, value: float, noise: float, side: int = 0) -> None:
        """With `side` 1 the truth is only known to be above `value`, and with -1 below it."""
        known = len(self._indices)
        for name in features:
            self._indices.setdefault(name, len(self._indices))
        covariance = numpy.eye(len(self._indices))
        covariance[:known, :known] = self._covariance
        mean = numpy.pad(self._mean, (0, len(self._indices) - known))
        vector, _ = self._vector(features)
        along = covariance @ vector
        spread = math.sqrt(max(float(vector @ along), 0) + noise**2) or 1.0
        shift = (value - float(vector @ mean)) / spread
        shrink = 1.0
        if side:  # the moments of a truncated normal
            inside = max(-side * shift, -30.0)
            pull = NORMAL.pdf(inside) / (math.erfc(-inside / math.sqrt(2)) / 2)
            shift = side * pull
            shrink = pull * (pull + inside)
        self._mean = mean + along * shift / spread
        self._covariance = covariance - numpy.outer(along, along) * shrink / spread**2


def expected_excess(mean: float, deviation: float) -> float:
    """Of a normal variable over zero."""
    z = mean / max(deviation, 1e-9)
    return mean * NORMAL.cdf(z) + deviation * NORMAL.pdf(z)
