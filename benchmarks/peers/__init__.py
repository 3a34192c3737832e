"""What Redan is measured against: published attacks and defenses, and plain uses of each library."""
