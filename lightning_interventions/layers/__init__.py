"""What the modules of a model are, and how users name them."""
