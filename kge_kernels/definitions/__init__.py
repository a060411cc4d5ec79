"""What the ops and both back ends share. It imports nothing else of the package."""
