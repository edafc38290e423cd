name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.command }}
    runs-on: ubuntu-22.04 # Its clang-format and clang-tidy are version 14.
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        command:
          - .ci/run
          - make test ARGS=--exhaustive
          - make test TORCH=2.10
          - make test TORCH=2.11
          - make test-installs
          - make test-stacks
    env:
      CXX: g++-12
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # Tests run the last release's guides and examples.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for torch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: ${{ matrix.command }}
