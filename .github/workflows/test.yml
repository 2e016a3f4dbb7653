# UNTRIED: this workflow has never run. Remove this line once it has passed.
name: test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
        resolution: [highest]
        include:
          - { os: ubuntu-latest, resolution: lowest-direct }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    env:
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v7
      - uses: astral-sh/setup-uv@v10.0.1
        with:
          activate-environment: true
      - run: uv pip install --resolution ${{ matrix.resolution }} -r pyproject.toml
      - run: uv pip install ".[dev]"
      - run: pytest
