"""`patch`: our ops inside one Hugging Face model, with no copy of its forward and no table of architectures."""
