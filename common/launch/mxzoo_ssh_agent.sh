#!/usr/bin/env bash
# What mpirun calls in place of ssh, as: HOST DAEMON_COMMAND ARGUMENT...
# mpirun splits its own ssh setting at spaces, and leaves its installation path unquoted in the remote command.
set -euo pipefail

declare -a "ssh=($MXZOO_SSH)" # the launcher has quoted every word
quoted_prefix="'${MXZOO_MPI_PREFIX//\'/\'\\\'\'}'"
daemon=${2//"$MXZOO_MPI_PREFIX"/"$quoted_prefix"}
# shellcheck disable=SC2154
exec "${ssh[@]}" "$1" "$daemon" "${@:3}"
