"""What all HTTP protocols share. It imports none of them."""
