"""Images, labels, pairing and generated scenes."""
