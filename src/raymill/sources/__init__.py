"""Records to examples: text, chats, speech codes, tablature, teacher vectors and frames. No torch."""
