apiVersion: v2
name: alh
description: Watches LLM servers for drift in acceptance length and prefix-cache hits, and soaks one every night
type: application
version: 0.2.0
appVersion: "0.2.0"
