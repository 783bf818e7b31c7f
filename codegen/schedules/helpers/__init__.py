"""The launches around a main one, which any family may need."""
