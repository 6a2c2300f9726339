name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-latest
    container: python:3.14-bookworm # .ci/run installs Debian's packages
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-node@v6
        with:
          node-version: 26
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: .ci/run
      - run: .venv/bin/pytest -n3 -m extended

  others:
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
          cache: pip
      - run: python -m pip install -e ".[test,pettingzoo]"
      - name: Test what differs between systems
        run: xargs python -m pytest -n 2 --timeout 900 -m "" < .ci/portable-tests
      - name: Run the default study and an outside simulator's
        run: |
          turnlink study assault --out results/assault
          turnlink study examples/python/skirmish.study.yaml --out results/skirmish
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: results-${{ matrix.system }}
          include-hidden-files: true
          path: |
            results/*/report.html
            results/*/.turnlink/logs
