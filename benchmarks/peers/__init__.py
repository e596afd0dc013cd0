"""What Headrace is measured against. Each runs in a process of its own, and prints JSON."""
