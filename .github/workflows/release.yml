name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cross:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - run: >-
          rustup target add aarch64-linux-android aarch64-pc-windows-msvc
          aarch64-unknown-linux-gnu aarch64-unknown-linux-ohos
      - run: make cross

  wheels:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, target: x86_64-unknown-linux-gnu, manylinux: "2_28" }
          - { os: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu, manylinux: "2_28" }
          - { os: windows-11-arm, target: aarch64-pc-windows-msvc, manylinux: "off" }
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with: { python-version-file: .python-version }
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          manylinux: ${{ matrix.manylinux }}
          args: --locked --release --out dist
      - name: Import it
        shell: bash
        run: pip install numpy && pip install --no-deps dist/*.whl && python -c "import npuasync"
      - uses: actions/upload-artifact@v7
        with: { name: "${{ matrix.target }}", path: dist }

  android:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - run: rustup target add aarch64-linux-android
      - run: pipx run "cibuildwheel>=4.4" --only cp314-android_arm64_v8a --output-dir dist
      - uses: actions/upload-artifact@v7
        with: { name: aarch64-linux-android, path: dist }

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
      - uses: PyO3/maturin-action@v1
        with: { command: sdist, args: --out dist }
      - uses: actions/upload-artifact@v7
        with: { name: sdist, path: dist }

  draft:
    if: github.ref_type == 'tag'
    needs: [cross, wheels, android, sdist]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with: { path: dist, merge-multiple: true }
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
