"""What people see of a run: W&B, progress, the dashboard and the report."""
