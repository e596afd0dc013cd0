"""A run's folder: checkpoints, journal and lease, on a disk or in a bucket."""
