"""Hugging Face's folders: JSON settings beside safetensors files."""
