name: CI

on:
  push:
    branches: [main]
  pull_request:
  release:
    types: [published]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - name: Install
        run: |
          pip install "torch<2.15" torchvision --index-url https://download.pytorch.org/whl/cpu
          pip install -e ".[test]"
      - name: Lint, and run kvcopy under sanitizers
        if: runner.os == 'Linux'
        run: |
          .ci/lint
          .ci/sanitize
      - name: Compile the graphs for NPU platforms 3720 and 4000, with no device
        if: runner.os == 'Windows'
        run: python -m pytest tests/npu/test_offline_compile.py
      - name: Test
        if: ${{ !cancelled() }}
        run: python -m pytest -m "" --ignore tests/npu/test_offline_compile.py

  build:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: pip install build "cibuildwheel>=4.4,<5"
      - name: Build the sdist
        if: runner.os == 'Linux'
        run: python -m build --sdist
      - name: Build the wheel and test its kernel
        run: python -m cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ runner.os }}
          path: dist/
          if-no-files-found: error

  release:
    if: github.event_name == 'release'
    needs: [test, build]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          path: dist
          merge-multiple: true
      - name: Attach the wheels and the sdist
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          TAG: ${{ github.event.release.tag_name }}
        run: gh release upload "$TAG" dist/* --clobber
