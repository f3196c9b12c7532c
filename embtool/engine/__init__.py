"""The one streaming loop, and the reader and writer interfaces on either side of it."""
