"""Bytes on a disk, in a bucket or in scratch, and publishing them. It knows no table."""
