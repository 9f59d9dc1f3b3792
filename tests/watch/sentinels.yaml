# One hot type with four short sentinels.
content: canary
api: completions
types: { count: 2, hot: 1 }
tokens: { shared: 60, hot_type: [200, 260], cold_type: [100, 200], fresh: [30, 60], output: 25 }
sentinels: { hot_prompts: 4 }
