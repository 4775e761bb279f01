"""The seam to TransformerLens and Hugging Face."""
