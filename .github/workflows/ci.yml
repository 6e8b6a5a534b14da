name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      # The guests' kernels come from Debian 12's packages, and the tests load BPF programs.
      image: rust:1.95-bookworm
      options: --privileged --pid=host --cgroupns=host
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory '*'
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: target/dist/*
