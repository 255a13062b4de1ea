"""Reads models in Hugging Face's layout: JSON settings beside safetensors files."""
