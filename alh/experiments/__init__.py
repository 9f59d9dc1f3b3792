"""Several trials that differ in one thing. An experiment only chooses the next trial."""
