#!/usr/bin/env bash
# sbatch deploy/slurm/submit.sbatch workflow.yaml [flags of gpu-etl submit]
#
# Shortly before its time limit the job stops and puts itself back in the queue. After that, or after pre-emption or
# a failed node, the same command resumes. For GPUs, add --gpus=N to sbatch.
#SBATCH --job-name=gpu-etl
#SBATCH --nodes=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@180
#SBATCH --open-mode=append
set -u

out_of_time=
trap 'out_of_time=yes; kill -TERM "$job"' USR1
# Slurm may have signalled the job too, which takes a repeated TERM as one.
trap 'kill -TERM "$job"' TERM

gpu-etl submit "$@" &
job=$!

# A signal ends a wait early.
while kill -0 "$job" 2>/dev/null; do wait "$job"; done
wait "$job"
status=$?

if [ -n "$out_of_time" ] && [ "$status" -ne 0 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
