"""What splitting a gradient by term and by use has in common in all frameworks."""
