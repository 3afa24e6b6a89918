"""T5 from frames of features to tokens: by default, from a spectrogram to piano notes."""
