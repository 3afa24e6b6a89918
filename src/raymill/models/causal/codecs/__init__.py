"""Audio codecs from transformers: sound to speech codes, and back."""
