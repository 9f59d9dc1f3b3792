"""What every part of alh speaks: records, their columns, the policy and the verdict."""
