# More than the KV cache can hold, so that the server evicts prefixes and preempts running requests all the
# time. Answers and acceptance length must survive both. It saturates the server: keep it away from production.
# To make your own, copy this file and pass it to --workload. docs/workloads.md explains every key.

content: auto # prose; or, for the shipped canary, its grammar, with every answer checked
api: chat

types:
  fill_cache: 1.5 # as many types as take 1.5 times the cache that the server reports...
  count: 200 # ...or this many, where it reports none
  hot: 3 # these stay cached, so a cache that is broken can be told from one that is full
  hot_share: 0.4

# In the server's own tokens. All shrink together if the model's context is too short.
tokens:
  shared: 1000
  hot_type: [14000, 16000]
  cold_type: [13000, 16000]
  fresh: [2000, 4000]
  output: [1000, 3000] # long, since a request is preempted only when those that run outgrow the cache

arrivals:
  fill_cache: 1.3 # as many clients as need 1.3 times the cache for their requests...
  clients: 128 # ...or this many
  timeout_s: 1800 # a request waits in the server's queue by design

sentinels:
  cold_prompts: 0 # there are many cold types, and each would be evicted before it was asked again

warmup:
  sends_per_type: 0 # the cache cannot hold them all; the sentinels' baseline caches the hot ones

engine:
  max_sequences: 256 # so that the cache runs out before the batch does
  kv_blocks: 1024 # for the embedded engine alone: a quarter of its usual cache, which a CPU fills in seconds

policy:
  min_requests: 100 # each is worth several with short outputs
  # What this workload causes on purpose.
  warn_only: [preemptions, time_to_first_token, time_per_output_token]
