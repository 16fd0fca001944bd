"""What is particular to Fish S2-Pro: its files, its two transformers, its prompts and its codec."""
