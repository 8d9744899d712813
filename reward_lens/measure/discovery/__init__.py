"""What is being selected, with no features given."""
