name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

env:
  PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/ # torch without its gigabytes of CUDA

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make nightly OUT=runs/nightly
      - if: always() && hashFiles('runs/nightly/summary.md') != ''
        run: cat runs/nightly/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v6
        with:
          name: nightly
          path: runs/nightly # report.html, junit.xml, engine.log and the run itself

  # Too slow for every change: proof that the gate can still fail, and still stay silent.
  proof:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        target: [reproduce, score-detector]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make ${{ matrix.target }}
      - if: always()
        uses: actions/upload-artifact@v6
        with:
          name: ${{ matrix.target }}
          path: runs
          if-no-files-found: ignore
