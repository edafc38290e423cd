name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    name: Python ${{ matrix.python }}
    runs-on: ubuntu-22.04
    timeout-minutes: 120
    strategy:
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - name: The tag is the package's version
        run: grep -Fx "__version__ = \"${GITHUB_REF_NAME#v}\"" python/isoshard/__init__.py
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
      - run: make wheel
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.python }}
          path: |
            dist/*.whl
            ${{ matrix.python == '3.11' && 'dist/*.tar.gz' || '' }}

  release:
    needs: wheel
    runs-on: ubuntu-22.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --notes "See CHANGELOG.md."
        env:
          GH_TOKEN: ${{ github.token }}
