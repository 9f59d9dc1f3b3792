"""The fields of a request to OpenAI's, vLLM's or SGLang's completions and chats, besides its prompt and tools.

Left out are `request_id` and `session_id`, which in a dataset name its own rows.
"""

NUMBER_FIELDS = frozenset(
    {
        "frequency_penalty", "length_penalty", "max_completion_tokens", "max_tokens", "min_p", "min_tokens",
        "presence_penalty", "priority", "prompt_logprobs", "repetition_penalty", "seed", "stream_interval",
        "temperature", "thinking_token_budget", "top_k", "top_logprobs", "top_p", "truncate_prompt_tokens",
    }
)  # fmt: skip
REQUEST_FIELDS = NUMBER_FIELDS | {
    "add_generation_prompt", "add_special_tokens", "allowed_token_ids", "bad_words", "cache_salt", "chat_template",
    "chat_template_kwargs", "continue_final_message", "documents", "ebnf", "echo", "function_call", "functions",
    "guided_choice", "guided_grammar", "guided_json", "guided_regex", "ignore_eos", "include_reasoning",
    "include_stop_str_in_output", "json_schema", "kv_transfer_params", "logit_bias", "logprob_token_ids",
    "logprobs", "lora_path", "media_io_kwargs", "mm_processor_kwargs", "parallel_tool_calls", "prediction",
    "prompt_cache_key", "reasoning_effort", "regex", "repetition_detection", "response_format",
    "separate_reasoning", "service_tier", "skip_special_tokens", "spaces_between_special_tokens", "stop",
    "stop_regex", "stop_token_ids", "structural_tag", "structured_outputs", "suffix", "tool_choice",
    "truncation_side", "use_beam_search", "user", "verbosity", "vllm_xargs",
}  # fmt: skip
