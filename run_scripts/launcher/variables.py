"""The environment that a launcher gives to every rank."""

from __future__ import annotations

import json
import os
from fnmatch import fnmatchcase

from common.launch.mpirun import THREAD_VARIABLES
from run_scripts.launcher.request import Request, installed_package
from run_scripts.launcher.sizing import Size

# The caller's variables that ranks on other hosts need as well. The trainer has its own defaults for those it reads.
_PASSED_ON = (
    *("CACHE_MODE", "USE_*", "use_*", "OPTIMIZER", "TRAIN_STEP", "TEST_STEP", "INTERVAL", "LOSS_SCALE", "MXZOO_*"),
    *("DENSE_LR", "SPARSE_LR", "WARM_STEPS", "DECAY_START_STEPS", "DECAY_STEPS"),
    *("ASCEND_*", "HCCL_*", "MXREC_*", "GLOG_*", "PROFILING_*", "TOOLCHAIN_HOME", "BIND_INFO", "HUGE_TLB_ENABLE"),
    *("AclTimeout", "HD_CHANNEL_SIZE", "*_THREAD_NUM", "HOT_EMB_UPDATE_STEP", "SSD_SAVE_COMPACT_LEVEL"),
    *("FAST_UNIQUE", "RECORD_KEY_COUNT", "TF_DEVICE", "TF_CPP_*", "TF_ENABLE_*", "TF_NUM_*", "NUMBA_*"),
    *("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "LANG", "LC_*", *THREAD_VARIABLES),
)
_PROFILING = {
    "output": "./profiling",
    **dict.fromkeys(("training_trace", "task_trace", "aicpu"), "on"),
    **dict.fromkeys(("fp_point", "bp_point"), ""),
    "aic_metrics": "PipeUtilization",
}
_ASCEND_DEFAULTS = {
    "APPLY_GRADIENTS_STRATEGY": "sum_same_id_gradients_and_apply",
    "ASCEND_DEVICE_ID": "0",
    "ASCEND_GLOBAL_LOG_LEVEL": "3",
    "ENABLE_FORCE_V2_CONTROL": "1",
    "GLOG_logtostderr": "true",
    "GLOG_stderrthreshold": "2",
    "HCCL_CONNECT_TIMEOUT": "1200",
    "HCCL_OP_RETRY_ENABLE": "L0:0, L1:0, L2:0",
    "JOB_ID": "10086",
    "MXREC_LOG_LEVEL": "INFO",
    "MXREC_MODE": "ASC",
    "PROFILING_OPTIONS": json.dumps(_PROFILING),
    "RANK_ID_START": "0",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}
_PRELOADED = ("/usr/lib64/libgomp.so.1", "/usr/lib64/libstdc++.so.6")  # they need static TLS, so must load first


def host_variables(request: Request) -> dict[str, str]:
    """What does not depend on the job's size: the caller's values, and for Ascend upstream's defaults and paths."""
    patterns = [*_PASSED_ON, *os.environ.get("FORWARD_ENV", "").replace(",", " ").split()]
    variables = {name: value for name, value in os.environ.items() if any(fnmatchcase(name, p) for p in patterns)}
    variables["DLRM_CRITEO_DATA_PATH"] = str(request.data)
    if request.backend == "portable":
        return variables

    defaults = {**_ASCEND_DEFAULTS, "CUSTOMIZED_OPS_LIB_PATH": os.path.join(request.so_path, "libcust_ops.so")}
    preloaded = ":".join(filter(os.path.exists, _PRELOADED))
    if preloaded:
        defaults["LD_PRELOAD"] = preloaded
    if request.chief_ip:
        defaults.update(CM_CHIEF_PORT="60001", CM_CHIEF_DEVICE="0")
    variables.update({name: os.environ.get(name, value) for name, value in defaults.items()})

    site_packages = os.path.dirname(request.package_path)
    common_libraries = list(filter(os.path.isdir, [os.path.join(site_packages, "rec_sdk_common", "lib")]))
    before = [request.so_path, *common_libraries]
    after = None if installed_package() == request.package_path else site_packages
    variables["PYTHONPATH"] = _join(request.package_path, *before, os.environ.get("PYTHONPATH"), after)
    variables["LD_LIBRARY_PATH"] = _join(*before, "/usr/local/lib", os.environ.get("LD_LIBRARY_PATH"))
    return variables


def size_variables(request: Request, size: Size) -> dict[str, str]:
    ranks = str(size.ranks)
    variables = {"TRAIN_RANK_SIZE": ranks}
    if size.batch_size:
        variables["BATCH_SIZE"] = str(size.batch_size)
    if size.preset:
        variables["MXZOO_PRESET"] = size.preset
    if request.rank_table:
        variables.update(RANK_TABLE_FILE=request.rank_table, RANK_SIZE=ranks)
    elif request.chief_ip:
        variables.update(CM_CHIEF_IP=request.chief_ip, CM_WORKER_SIZE=ranks)
        if request.cluster is None:  # otherwise each rank's keeper finds its own host's address
            variables["CM_WORKER_IP"] = os.environ.get("CM_WORKER_IP", request.chief_ip)
    return variables


def _join(*folders: str | None) -> str:
    return os.pathsep.join(filter(None, folders))
