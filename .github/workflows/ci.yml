name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
        python: ["3.10", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    env:
      PYTHON: python
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - run: make lint
      # This includes the Mac's own call for cloning, and the tests marked mps. Those skip
      # themselves where torch finds no Apple GPU, and -rs lists what was skipped.
      - run: make test PYTEST_FLAGS=-rs
      - run: make test-scale
      - run: make test-newest
        if: matrix.python != '3.10'  # the newest torch needs 3.11
