"""Tiny Hugging Face models with random weights, saved as `hf:FOLDER` takes them."""

import torch
import transformers as hf

CONFIGS = {
    "dinov2": lambda: hf.Dinov2Config(
        hidden_size=16,
        num_hidden_layers=4,
        num_attention_heads=2,
        image_size=32,
        patch_size=8,
        initializer_range=0.1,
    ),
    "resnet": lambda: hf.ResNetConfig(embedding_size=8, hidden_sizes=[16] * 4, depths=[1] * 4),
}


def tiny_hugging_face(kind, folder, seed=0):
    torch.manual_seed(seed)
    model = hf.AutoModel.from_config(CONFIGS[kind]()).eval()
    model.save_pretrained(folder)
    hf.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return model
