name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.os }}, Python ${{ matrix.python }} ${{ matrix.cpu }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11", lint: true }
          - { os: ubuntu-latest, python: "3.13", cpu: generic }
          - { os: ubuntu-24.04-arm, python: "3.12" }
          - { os: macos-latest, python: "3.12" }
          - { os: windows-latest, python: "3.12" }
    defaults:
      run:
        shell: bash
    env:
      PYTHONUTF8: "1"
    steps:
      - name: Keep the link fasttucker/kernels, and line ends
        run: git config --global core.symlinks true && git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install torch without CUDA
        if: runner.os == 'Linux'
        run: pip install torch --index-url https://download.pytorch.org/whl/cpu
      - run: pip install --editable ".[test,lint]"
      - name: Compile for another processor
        if: matrix.cpu
        run: echo "NUMBA_CPU_NAME=${{ matrix.cpu }}" >> "$GITHUB_ENV"
      - name: Lint
        if: matrix.lint
        run: ruff check . && ruff format --check . && mypy
      - run: fasttucker doctor
      - run: pytest -n auto
