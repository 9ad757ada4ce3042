"""The tasks of transcription, of a file or as the sound comes."""
