# Builds and tests on the systems that .ci/run cannot reach. See docs/install.md.
name: Platforms

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    env:
      GNNLAYERS_CPU: "ON"
      GNNLAYERS_CUDA: "OFF"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - if: runner.os == 'Windows'
        run: printf 'CXX=clang-cl\nCMAKE_GENERATOR=Ninja\n' >> "$GITHUB_ENV"
      - run: pip install --verbose ".[train]" pytest pytest-xdist hypothesis ninja
      - run: gnnlayers info && gnnlayers fit --config rgcn_umls
      # From another folder, the checkout's sources do not hide the installed package.
      - run: pytest -n auto primitives graph ops loader models -k "not compile"
        working-directory: tests

  wheels:
    if: github.event_name == 'workflow_dispatch'
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse
