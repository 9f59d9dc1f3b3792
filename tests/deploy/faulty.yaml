# With these short requests, and blocks of 8 tokens, stale-lookahead does its damage within seconds.
content: canary
api: completions
types: { count: 4, hot: 2, hot_share: 0.62 }
tokens: { shared: 30, hot_type: [280, 300], cold_type: [100, 220], fresh: [20, 40], output: 16 }
arrivals: { clients: 4, pause_s: 0.04 }
sentinels: { hot_prompts: 8, cold_prompts: 2 }
engine: { max_sequences: 4 }
policy:
  warn_only: [time_to_first_token, time_per_output_token]
