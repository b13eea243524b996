"""DCNv2's optimizers, at true rates. Upstream's nominal rates for Adam are 33 and 28, over a loss scale of 65536."""

from common.optimizers import Adagrad, Adam, OptimizerChoices

optimizers = OptimizerChoices(adam=Adam(rate=33 / 65536, sparse_rate=28 / 65536), adagrad=Adagrad(rate=0.004))
