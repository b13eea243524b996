"""DCNv2's loss scale. Adam trains in mixed precision and needs one; the Adagrad recipe stays in float32."""

from common.loss_scale import LossScalePolicy

loss_scale = LossScalePolicy(adam=65536)
