"""Judging a model and handing it on: held-out loss, benchmark tasks, samples and export."""
