"""Views of a run: MLflow, the report and the progress display."""
