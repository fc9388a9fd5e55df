"""How a table's cells become each task's targets, and which task they suit."""
