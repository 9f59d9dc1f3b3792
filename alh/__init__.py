"""A soak harness for LLM servers: is it getting worse while it runs, for which prompts, and why?

`alh.api` is the public Python interface. Every other module is private, and may change in any release.
"""

__version__ = "0.2.0"
