#!/usr/bin/env bash
# Builds the goldens of a scenario or suite as a Slurm array job, on CPU nodes.
#
#   ci/slurm-goldens.sh GOLDENS SHARDS SCENARIO [more flags for `logitdiff golden build`]
#
# GOLDENS must be on a file system that all nodes share. GOLDEN_SBATCH holds options for sbatch,
# such as a partition. The exit code is that of the worst shard.
set -euo pipefail
goldens=$1 shards=$2
shift 2
mkdir -p "$goldens/logs"
read -ra options <<<"${GOLDEN_SBATCH:-}"

# The reference takes every core of its node. A requeued task keeps the goldens that it finished.
sbatch --wait --job-name logitdiff-goldens --array "1-$shards" --requeue --exclusive \
    --open-mode append --output "$goldens/logs/shard-%a.log" "${options[@]}" \
    /dev/stdin "$goldens" "$shards" "$@" <<'JOB'
#!/usr/bin/env bash
exec logitdiff golden build "${@:3}" --goldens "$1" --shard "$SLURM_ARRAY_TASK_ID/$2"
JOB
