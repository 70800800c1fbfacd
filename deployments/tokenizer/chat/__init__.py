"""Replies with a structure: JSON, tool calls and thinking. One layout gives both the grammar and the parser."""
