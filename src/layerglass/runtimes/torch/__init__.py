"""PyTorch modules. Importing anything below this package imports torch, `loading` aside."""
