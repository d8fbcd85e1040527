"""Terminal and HTML reports, built from typed results. This package imports no framework."""
