name: test

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: tests/run
      - run: sudo apt-get install --yes --no-install-recommends shellcheck cppcheck
      - run: .ci/lint

  licences:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: EmbarkStudios/cargo-deny-action@v2
        with:
          command: check licenses sources

  packages:
    # The packages need the glibc that they are built on, so this is the oldest that they support.
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/checkout@v4
      - run: sudo apt-get update
      - run: sudo apt-get install --yes libibverbs-dev librdmacm-dev pkg-config libclang-dev rpm
      - run: packaging/build
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: target/packages
