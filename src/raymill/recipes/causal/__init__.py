"""The causal language model that multipack, lora and gpt share."""
