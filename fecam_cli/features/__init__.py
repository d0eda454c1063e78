"""From images to features: backbones, the encoder that runs one, and the embedding loop."""
