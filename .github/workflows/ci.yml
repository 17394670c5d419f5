name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: bash .ci/run

  apple-silicon:
    runs-on: macos-15
    strategy:
      fail-fast: false
      matrix:
        constraints: ["", "-c .ci/lowest.txt"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # With Metal, mlx-vlm rotates by another path than it does on Linux.
      - run: pip install ${{ matrix.constraints }} -e '.[test]' pillow requests
      - run: pip install ${{ matrix.constraints }} --no-deps mlx-vlm
      # Without the runner's virtual GPU, the kernels would only be emulated.
      - run: python -c "import mlx.core as mx; assert mx.metal.is_available()"
      - run: ropegen build --check
      # Apple's compiler builds every library that a call can need.
      - run: ropegen verify
      # Only here can a test leave the process on another device than it began on.
      - run: pytest
      - run: pytest -m slow tests/cache tests/patching tests/ports
      - run: ropegen bench
