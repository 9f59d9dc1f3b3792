# The canary workload, cut down so that a whole soak takes seconds.
content: canary
api: completions
types: { count: 4, hot: 2 }
tokens: { shared: 60, hot_type: [200, 260], cold_type: [100, 200], fresh: [30, 60], output: 24 }
arrivals: { clients: 4 }
sentinels: { hot_prompts: 4, cold_prompts: 2 }
engine: { max_sequences: 4 }
policy:
  min_requests: 5
  warn_only: [time_to_first_token, time_per_output_token]
