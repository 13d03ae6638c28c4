name: nightly triage

on:
  schedule:
    - cron: "0 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  triage:
    runs-on: ubuntu-latest
    timeout-minutes: 350
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install bisect-nn
        env:
          # A repository variable that holds git+https://... or the path of a checkout.
          SOURCE: ${{ vars.BISECT_NN_SOURCE }}
        run: pip install "$SOURCE"
      # Install tonight's build of your runtime here. Give it an environment of its own, and name it:
      #   echo "VIRTUAL_ENV=$PWD/venv" >> "$GITHUB_ENV"

      - name: Fetch the last run
        uses: actions/cache/restore@v4
        with:
          path: baseline
          key: triage-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: triage-
      - name: Triage
        run: |
          baseline=()
          if [ -f baseline/triage.json ]; then baseline=(--baseline baseline); fi
          bisect-nn triage models/ --a ort --b tvm --out triage "${baseline[@]}"

      - name: Summarise, and make this run the next baseline
        id: keep
        if: ${{ !cancelled() && hashFiles('triage/triage.json') != '' }}
        run: |
          cat triage/summary.md >> "$GITHUB_STEP_SUMMARY"
          rm -rf baseline
          mkdir -p baseline triage/bugs
          cp -r triage/triage.json triage/bugs baseline/
      # A pull request's workflow can read this cache. Where strangers can open one, keep the baseline elsewhere.
      - uses: actions/cache/save@v4
        if: ${{ !cancelled() && steps.keep.outcome == 'success' }}
        with:
          path: baseline
          key: triage-${{ github.run_id }}-${{ github.run_attempt }}
      # All else in triage/ can hold your models' weights, inputs and names.
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: repros
          path: triage/shareable
          if-no-files-found: ignore
