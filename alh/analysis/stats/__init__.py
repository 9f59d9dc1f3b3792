"""The statistical methods, and the measures that they are applied to."""
