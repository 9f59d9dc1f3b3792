"""A spec and a seed give a lazy plan of requests. Nothing here sends one."""
