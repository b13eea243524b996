"""What run.sh, run_1_16_8192.sh and run_2_16_8192.sh do."""
