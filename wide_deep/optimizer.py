"""Wide & Deep's optimizers. Upstream's is Adam with LazyAdam, at one constant rate."""

from common.optimizers import Adam, OptimizerChoices

optimizers = OptimizerChoices(adam=Adam(rate=0.001))
