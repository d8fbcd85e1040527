"""Read delimited text tables, for training data and for logs.

- `encoding` decodes bytes.
- `layout` finds the separator and the header row.
- `reader` parses the rows into columns of strings.
- `numbers` converts strings to floats, with a decimal point or a decimal comma.
- `quantities` separates numbers from their units, and `dates` converts dates to seconds.

Import the module that you need: `encoding` and `layout` do not load PyArrow.
"""
