"""`diff` on captures, msprobe dumps and `.vis` files, over all their steps and ranks."""
