#!/usr/bin/env bash
# DCNv2 on 1 host of 16 NPUs, with a batch of 8192 on each.
# Usage: run_1_16_8192.sh SO_PATH PACKAGE_PATH HCCL_JSON DATA [IP] [TRAINER FLAG...]; --help says more.
exec "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/mxzoo-launch" run_1_16_8192.sh dcnv2 1 16 8192 "$@"
