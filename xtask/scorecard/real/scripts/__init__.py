"""Programs that run inside an installed release, and import nothing from the scorecard."""
