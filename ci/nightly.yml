# Copy to .github/workflows/. Device hosts only record; a CPU runner judges.
# Set the repository variable LOGITDIFF_WHEEL to the path or URL of a logitdiff wheel.
name: logitdiff

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

env:
  WHEEL: ${{ vars.LOGITDIFF_WHEEL }}
  HF_TOKEN: ${{ secrets.HF_TOKEN }}

jobs:
  record:
    runs-on: [self-hosted, linux]
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        # At most one for each batch size of each of the suite's runs.
        shard: [1, 2, 3]
    steps:
      - uses: actions/checkout@v4
      # Its own environment, so that python3 stays the one that has the Neuron SDK.
      - run: python3 -m venv --clear .logitdiff && .logitdiff/bin/pip install "$WHEEL"
      # The job's own limit would cancel it and lose the shard, so these two come first.
      - timeout-minutes: 330
        run: >-
          .logitdiff/bin/logitdiff record ci/suite.toml --backend neuron --compile-timeout 5400
          --shard ${{ matrix.shard }}/${{ strategy.job-total }} --out shard
      # A shard whose backend broke still has results, and its logs.
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: shard-${{ matrix.shard }}
          path: shard
          retention-days: 2

  judge:
    needs: record
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m venv .logitdiff && .logitdiff/bin/pip install "$WHEEL"
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          path: shards
      - uses: actions/cache/restore@v4
        with:
          path: kept
          key: logitdiff-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: logitdiff-
      - run: >-
          .logitdiff/bin/logitdiff merge shards/* --out night --goldens kept/goldens
          --history kept/history --known-failures ci/known-failures.toml
      # Failing nights belong in the history too.
      - if: ${{ !cancelled() }}
        uses: actions/cache/save@v4
        with:
          path: kept
          key: logitdiff-${{ github.run_id }}-${{ github.run_attempt }}
      # What broke, how badly, what changed since the last good night, and how to repeat it.
      - if: ${{ !cancelled() }}
        run: cat night/report.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: report
          path: |
            night
            kept/history
