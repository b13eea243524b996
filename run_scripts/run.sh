#!/usr/bin/env bash
# Wide&Deep on 1 host of 8 NPUs, with a batch of 4096 on each.
# Usage: run.sh SO_PATH PACKAGE_PATH HCCL_JSON DATA [IP] [TRAINER FLAG...]; --help says more.
exec "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/mxzoo-launch" run.sh wide_deep 1 8 4096 "$@"
