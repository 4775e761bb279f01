"""What is probed: features, labels, controls and the split."""
