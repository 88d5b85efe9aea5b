"""From images to boxes: the predictor and its outputs."""
