"""What happened to the data: its figures, the checks on them, and the page that shows them."""
