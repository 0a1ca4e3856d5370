#!/usr/bin/env bash
# Records a suite as a Slurm array job, then merges and judges it in a job of its own.
#
#   ci/slurm.sh OUT SHARDS SUITE --backend neuron [more flags for `logitdiff record`]
#
# OUT must be on a file system that all nodes share. RECORD_SBATCH and MERGE_SBATCH hold options
# for sbatch, such as a partition; MERGE_FLAGS holds flags for `logitdiff merge`.
# The exit code is that of the merge.
set -euo pipefail
out=$1 shards=$2
shift 2
mkdir -p "$out"
read -ra record_sbatch <<<"${RECORD_SBATCH:-}"
read -ra merge_sbatch <<<"${MERGE_SBATCH:-}"
read -ra merge_flags <<<"${MERGE_FLAGS:-}"

# With --resume, a task that is pre-empted and requeued keeps its finished work, and adds to
# its log. Slurm does not know of Neuron cores, so two tasks on one node would compete for them.
array=$(
    sbatch --parsable --job-name logitdiff --array "1-$shards" --requeue --exclusive \
        --open-mode append --output "$out/shard-%a.log" "${record_sbatch[@]}" \
        /dev/stdin "$out" "$shards" "$@" <<'JOB'
#!/usr/bin/env bash
exec logitdiff record "${@:3}" --resume \
    --shard "$SLURM_ARRAY_TASK_ID/$2" --out "$1/shards/$SLURM_ARRAY_TASK_ID"
JOB
)

# It runs however the shards end, and reports those that are missing or broken.
sbatch --wait --job-name logitdiff-merge --dependency "afterany:${array%%;*}" \
    --output "$out/merge.log" "${merge_sbatch[@]}" /dev/stdin "$out" "${merge_flags[@]}" <<'JOB'
#!/usr/bin/env bash
exec logitdiff merge "$1"/shards/* --out "$1/merged" "${@:2}"
JOB
