"""What every other package needs: errors, files, limits, arrays and buckets. It knows no model."""
