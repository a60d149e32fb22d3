"""Runs requests on real tokenizers and templates, with logits that the test makes up."""

from dataclasses import dataclass

import numpy as np

from pipeline.decoding.options import Options
from pipeline.decoding.request import Requests
from tests.support.folders import model_files

CHAT = [{"role": "user", "content": "What is the weather in Paris?"}]

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city, such as <北京>.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "maxLength": 20},
                "unit": {"$ref": "#/$defs/unit"},
            },
            "required": ["city"],
            "$defs": {"unit": {"enum": ["celsius", "kelvin"]}},
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "get_time"}}
TOOLS = [WEATHER, CLOCK]

PLAIN = """
{%- for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
{{ opening or "" }}"""

HERMES = r"""
{%- if tools %}{{ "<|im_start|>system\nWrite <tool_call>{\"name\": ..., \"arguments\": ...}" }}
{{- tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>
{% endfor %}<|im_start|>assistant
{{ opening or "" }}"""

LLAMA3 = """
{%- if tools %}Write {"name": ..., "parameters": ...} for {{ tools | tojson }}{% endif %}
{%- for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>
{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}
{% endfor %}<|start_header_id|>assistant<|end_header_id|>"""

SMOLLM2 = "{# named SmolLM, trained by Hugging Face<|im_end|> #}" + PLAIN
_TOOLS_SHOWN = "{% if tools %}{{ tools | tojson }}{% endif %}"
# Each has the signs of its family's template, and shows as little of calls as that does.
FORMATS = {
    "hermes": HERMES,
    "llama3": LLAMA3,
    "smollm2": SMOLLM2,
    "generic": PLAIN,
    "xml": "{# <function= <parameter= #}" + HERMES,
    "mistral": '{# [TOOL_CALLS] "id": #}' + HERMES.replace("<tool_call>", ""),
    "granite": "{# <|start_of_role|> <|tool_call|> #}" + _TOOLS_SHOWN + PLAIN,
    "phi4-mini": "{% if messages[0].tools %}<|tool|>{{ messages[0].tools }}<|/tool|>{% endif %}"
    + PLAIN,
    "lfm2": "List of tools: " + _TOOLS_SHOWN + PLAIN,
    "gpt-oss": "{# <|channel|>analysis<|message|> #}"
    + _TOOLS_SHOWN
    + """{% for message in messages %}<|start|>{{ message.role }}<|channel|>{{ message.thinking }}
<|message|>{{ message.content }}{{ message.tool_calls | tojson if message.tool_calls }}<|call|>
{% endfor %}<|start|>assistant""",
}


@dataclass
class Outcome:
    text: str
    reasoning: str
    calls: list[tuple[str, str]]
    tokens: list[int]
    forced: int
    finished: bool


class Scripted:
    def __init__(self, tokenizer, template, folder):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        self.tokenizer = tokenizer
        self.requests = Requests(model_files(folder), tokenizer)

    def prompt_text(self, messages, **options):
        ids = self.requests.prepare(messages, Options(**options)).prompt_ids
        return b"".join(map(self.tokenizer.spell, ids)).decode()

    def say(self, script, prompt=CHAT, *, bytewise=False, **options):
        """The reply of a model that wants to write ``script``, and then to end its turn."""
        spellings = self.tokenizer.token_bytes

        def logits(tokens):
            rest = script.encode()[sum(len(spellings[token]) for token in tokens) :]
            scores = np.zeros(len(spellings), np.float32)
            for token, spelling in enumerate(spellings):
                if spelling and rest.startswith(spelling):
                    scores[token] = 50 + (-len(spelling) if bytewise else len(spelling))
            scores[list(self.tokenizer.end_ids)] = 1
            return scores

        return self.run(logits, prompt, **options)

    def babble(self, noise, **options):
        """The reply of a model with random logits."""
        random = np.random.default_rng(noise)

        def logits(_):
            scores = random.normal(size=self.tokenizer.size).astype(np.float32)
            scores[self.tokenizer.added_tokens["</think>"]] += 2
            return scores

        return self.run(logits, CHAT, **options)

    def run(self, logits_after, prompt, *, drafts=True, max_new_tokens=600, **options):
        request = self.requests.prepare(prompt, Options(**options))
        sampler, writer = request.sampler, request.writer
        tokens, pieces, promised, forced = [], [], [], 0
        while len(tokens) < max_new_tokens and not (sampler.finished or writer.stopped):
            promised = promised or (sampler.forced() if drafts else [])
            logits = logits_after(tokens)
            tokens.append(sampler.pick(logits))
            if promised:
                assert tokens[-1] == promised.pop(0)
                forced += 1
            pieces.append(writer.push(tokens[-1], logits))
        pieces.append(writer.finish())
        assert "".join(piece.text for piece in pieces) == writer.text
        assert "".join(piece.reasoning for piece in pieces) == writer.reasoning
        deltas = [(d.index, d.id, d.name, d.arguments) for p in pieces for d in p.tool_calls]
        assert deltas == [(i, c.id, c.name, c.arguments) for i, c in enumerate(writer.tool_calls)]
        calls = [(call.name, call.arguments) for call in writer.tool_calls]
        finished = sampler.finished or writer.stopped
        return Outcome(writer.text, writer.reasoning, calls, tokens, forced, finished)
