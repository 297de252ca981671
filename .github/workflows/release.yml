name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2022, macos-15]
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Build the wheel and the zip
        run: |
          rustup update stable
          python scripts/package.py
      - name: Install ComfyUI's packages
        run: |
          python -m pip install uv
          uv pip install --system --torch-backend cpu --group comfyui
      - name: Run the demo from the zip
        run: |
          python -m zipfile --extract dist/*.zip unpacked
          python unpacked/lora_safe_compile demo --cpu --host oldest --rounds 1
      - name: Build the sdist
        if: matrix.os == 'ubuntu-24.04'
        run: .cache/package-tools/bin/maturin sdist --out dist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: dist/*
          if-no-files-found: error

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --draft --generate-notes
