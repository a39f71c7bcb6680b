"""What an allocation runs."""
