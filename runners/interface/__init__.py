"""The types that services exchange with runners. It imports no torch, and no other folder."""
