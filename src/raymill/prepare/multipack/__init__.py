"""`raymill prepare multipack`: recordings and their transcripts to speech codes."""
