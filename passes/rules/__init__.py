"""What each op does to dimensions, and how sharding moves through it."""
