"""`axpy`, with its terms and arithmetic."""
