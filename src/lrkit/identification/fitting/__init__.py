"""Least-squares fits of lines and decay curves to logged learning rates."""
