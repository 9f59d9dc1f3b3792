# The traffic of vLLM issue 41838: long prompts that share most of their text, a few of them very popular.
# To make your own, copy this file and pass it to --workload. docs/workloads.md explains every key.

content: prose # generated survey reports, and a question about one section
api: chat

types:
  count: 60
  hot: 5 # these few...
  hot_share: 0.5 # ...carry half of the requests

# In the server's own tokens. All shrink together if the model's context is too short.
tokens:
  shared: 4000 # opens every prompt
  # Lengths differ by type, with the hot ones longest: equal lengths nearly hide lookahead bugs.
  hot_type: [23500, 24500]
  cold_type: [21500, 23500]
  fresh: [2500, 3500] # new in every request
  output: 40

# Poisson arrivals in a 20-minute cycle. The pauses let the queue drain, which some bugs need.
arrivals:
  stages:
    - { duration_s: 180, rate: 10 }
    - { duration_s: 180, rate: 15 }
    - { duration_s: 230, rate: 20 }
    - { duration_s: 10, rate: 0 }
    - { duration_s: 180, rate: 20 }
    - { duration_s: 230, rate: 15 }
    - { duration_s: 180, rate: 10 }
    - { duration_s: 10, rate: 0 }
