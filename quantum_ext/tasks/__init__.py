"""What a network is asked to do, its success and that success's gradient."""
