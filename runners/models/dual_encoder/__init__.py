"""CLIP, SigLIP and SigLIP 2: a tower for pictures and one for texts, with one space of vectors."""
