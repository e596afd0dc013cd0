"""Finds a source's files and reads their bytes, on a disk, in a bucket, on the web or the hub."""
