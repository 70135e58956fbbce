"""What every trainer shares, and what every online trainer shares."""
