"""autofit's choice beside a grid, on one job of each kind of loop."""
