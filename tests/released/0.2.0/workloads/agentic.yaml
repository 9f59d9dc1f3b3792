# Agents at work: long conversations in which every turn sends the whole history again, plus a tool's result.
# Nearly all of each prompt should hit the cache, including blocks that the turn before has only just written.
# To make your own, copy this file and pass it to --workload. docs/workloads.md explains every key.

content: auto # prose; or, for the shipped canary, its grammar, with every answer checked
api: chat

types:
  count: 6 # agents, each with instructions and tools of its own
  hot: 3
  zipf: 1

# In the server's own tokens. All shrink together if the model's context is too short.
tokens:
  shared: 2000
  hot_type: [8000, 10000]
  cold_type: [5000, 8000]
  fresh: { distribution: lognormal, mean: 1200, stddev: 1200, min: 100, max: 8000 } # each turn's tool result
  output: { distribution: lognormal, mean: 200, stddev: 150, min: 40, max: 1000 }

# Four are open for each client, so that a turn has ended before its next is sent. Unscaled, they take about
# 300,000 tokens of cache. If yours is too small for them a note says so, and --clients lowers their number.
conversations:
  turns: [8, 30]

arrivals:
  clients: 4
  pause_s: 0.05

policy:
  # Latency follows the length of the few conversations that happen to be open.
  warn_only: [time_to_first_token, time_per_output_token]
