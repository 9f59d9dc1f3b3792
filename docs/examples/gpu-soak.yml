# A twelve-hour soak on your own GPU runner, which has `vllm` on its PATH. Copy it to .github/workflows/.
name: soak

on:
  schedule:
    - cron: "0 18 * * 5"
  workflow_dispatch:

jobs:
  soak:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 800
    env:
      ALH_SOURCE: ${{ vars.ALH_SOURCE }} # git+https://.../alh.git@COMMIT, or the path of a wheel
      MODEL: meta-llama/Llama-3.1-8B-Instruct
      DRAFT: yuhuili/EAGLE3-LLaMA3.1-Instruct-8B
      HF_TOKEN: ${{ secrets.HF_TOKEN }}
    steps:
      - run: python3 -m venv .venv && .venv/bin/pip install "$ALH_SOURCE"
      - run: >
          .venv/bin/alh soak --hours 12 --engine vllm --model "$MODEL" --out "$RUNNER_TEMP/soak" --
          --speculative-config "{\"method\": \"eagle3\", \"model\": \"$DRAFT\", \"num_speculative_tokens\": 5}"
      - if: always()
        run: cat "$RUNNER_TEMP/soak/summary.md" >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v6
        with:
          name: soak
          path: ${{ runner.temp }}/soak
