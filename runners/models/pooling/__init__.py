"""What the embedders and cross-encoders share. It imports no family."""
