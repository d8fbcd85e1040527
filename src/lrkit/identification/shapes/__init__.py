"""Recognition of each schedule shape, and estimation of its arguments."""
