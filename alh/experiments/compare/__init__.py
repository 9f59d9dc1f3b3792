"""`alh compare`: the same prompts on several servers or in several runs, and how the answers differ."""
