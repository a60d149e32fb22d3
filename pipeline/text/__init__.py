"""Text in and out: tokens, chat templates, streaming, tool calls and grammars."""
