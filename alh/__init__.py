"""A soak harness for LLM servers: is it getting worse while it runs, for which prompts, and why?"""

__version__ = "0.1.0"
