"""`mx_rec.constants.constants`."""

from __future__ import annotations

import enum
from typing import Any

ASCEND_GLOBAL_HASHTABLE_COLLECTION = "ASCEND_GLOBAL_HASHTABLE_COLLECTION"
ASCEND_SPARSE_LOOKUP_LOCAL_EMB = "ASCEND_SPARSE_LOOKUP_LOCAL_EMB"
ASCEND_SPARSE_LOOKUP_ID_OFFSET = "ASCEND_SPARSE_LOOKUP_ID_OFFSET"
ASCEND_SPARSE_LOOKUP_UNIQUE_KEYS = ASCEND_SPARSE_LOOKUP_ID_OFFSET  # the address list of older releases
ASCEND_SPARSE_LOOKUP_ENTRANCE = "ASCEND_SPARSE_LOOKUP_ENTRANCE"
ASCEND_CUTTING_POINT_INITIALIZER = "ASCEND_CUTTING_POINT_INITIALIZER"
ASCEND_TIMESTAMP = "ASCEND_TIMESTAMP"

LIBREC_TF_NPU_OPS_SO = "librecsdk_tf_npu_ops.so"
LIBREC_TF_REC_V1_CPU_SO = "librecsdk_tf_rec_v1_cpu_ops.so"
LIBREC_EOS_OPS_SO = "librec_eos_ops.so"
LIBASC_OPS_SO = "libasc_ops.so"

TRAIN_CHANNEL_ID = 0
EVAL_CHANNEL_ID = 1


class BaseEnum(enum.Enum):
    @classmethod
    def mapping(cls, value: Any) -> BaseEnum:
        for member in cls:
            if member is value or member.value == value:
                return member
        raise KeyError(f"{value!r} is none of {[member.value for member in cls]}")


class CacheModeEnum(enum.Enum):
    HBM = "HBM"
    DDR = "DDR"
    SSD = "SSD"
