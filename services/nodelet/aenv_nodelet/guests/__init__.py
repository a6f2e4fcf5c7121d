"""One running guest, from its cell to its release."""
