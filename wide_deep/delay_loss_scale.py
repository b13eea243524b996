"""Wide & Deep's loss scale: none, as upstream. LOSS_SCALE sets one."""

from common.loss_scale import LossScalePolicy

loss_scale = LossScalePolicy()
