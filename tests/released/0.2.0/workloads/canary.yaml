# The mix of skewed-30k in the canary's grammar, small enough for two CPU cores. Every answer is checked.
# These settings reproduce the acceptance-length drift of vLLM 0.10.1 to 0.22.1.

content: canary
api: completions

types:
  count: 60
  hot: 5 # these few...
  hot_share: 0.5 # ...carry half of the requests

# With the shared part, types run from 350 to 1,100 tokens. The hot ones are longest: a stale block-table
# entry exists only where the row's last occupant was longer than the new one.
tokens:
  shared: 130
  hot_type: [770, 970]
  cold_type: [220, 770]
  fresh: [40, 100]
  output: 40

# The queue has to drain now and then; a saturated one hides the bug.
arrivals:
  clients: 4
  pause_s: 0.08 # the mean of an exponential pause

engine:
  draft_tokens: 5
  max_sequences: 4

policy:
  # CI machines are noisy, so latency only warns.
  warn_only: [time_to_first_token, time_per_output_token]
