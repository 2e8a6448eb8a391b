name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11" # the one that constraints.txt was resolved for
      - run: .ci/run
        env:
          # The CPU build meets torch's pin too. PyPI's brings several gigabytes of CUDA libraries.
          PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/
