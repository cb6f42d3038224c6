name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  plugins:
    strategy:
      matrix:
        plugin: [cuda, rocm, sim]
        machine:
          - { runner: ubuntu-24.04, arch: x86_64 }
          - { runner: ubuntu-24.04-arm, arch: aarch64 }
          - { runner: windows-2025, arch: AMD64 }
          - { runner: windows-11-arm, arch: ARM64 }
    runs-on: ${{ matrix.machine.runner }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install "cibuildwheel==4.4.*"
      - run: >-
          python -m cibuildwheel packages/aimdo-${{ matrix.plugin }}
          --config-file ci/cibuildwheel.toml --archs ${{ matrix.machine.arch }} --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.plugin }}-${{ matrix.machine.arch }}
          path: dist/*.whl

  release:
    needs: plugins
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - run: python -m pip install build --requirement ci/requirements-wheels.txt
      - name: Build the sdists and the pure wheels
        run: |
          for package in packages/*; do python -m build --sdist --outdir dist "$package"; done
          for pure in packages/aimdo{,-core,-comfyui,-kernels}; do python -m build --wheel --outdir dist "$pure"; done
      - run: python ci/check_wheels.py dist
      - if: github.ref_type == 'tag'
        run: gh release create "$GITHUB_REF_NAME" dist/* --draft --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
