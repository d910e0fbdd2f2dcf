"""Commands for serving."""
