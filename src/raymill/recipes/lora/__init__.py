"""The lora recipe: adapters on long streams of events, or on text."""
