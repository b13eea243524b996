#!/usr/bin/env bash
# DCNv2 on 2 hosts of 16 NPUs, with a batch of 8192 on each. Set HOSTS=THIS_HOST,OTHER_HOST.
# Usage: run_2_16_8192.sh SO_PATH PACKAGE_PATH HCCL_JSON DATA [IP] [TRAINER FLAG...]; --help says more.
exec "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/mxzoo-launch" run_2_16_8192.sh dcnv2 2 16 8192 "$@"
