name: test
on: [push, pull_request]
permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      # Everything on the Python in .python-version, then the core and `lrkit train` on 3.15.
      - run: make test
