"""Tiny transformers checkpoints with random weights, built offline."""

import copy

VOCABULARY_SIZE = 512  # of the output layer; the tokenizer has fewer, as in many real models
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKER_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

CHAT_TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\nCall a tool as <tool_call>{"name": ..., "arguments": ...}' }}
    {{- '</tool_call>\n' + tools | tojson + '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson + '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
""".strip()

CORPUS = """
system user assistant tool. You are a helpful assistant. Hello there, how are you today?
What is the capital of France? The capital of France is Paris, and the weather there is mild.
The quick brown fox jumps over the lazy dog, then it runs into the forest with another fox.
Please write a short story about the sea, and tell me one more thing that happened after that.
A model reads the tokens in its context and answers each question with the next token in turn.
def add(first, second): return first + second  # one two three four five six seven eight nine ten
{"name": "weather", "arguments": {"city": "Paris", "days": 3, "metric": true, "other": null}}
café naïve 你好，世界 🙂
"""


def save_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE - 16,
        special_tokens=CONTROL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([CORPUS], trainer)
    bpe.add_tokens(MARKER_TOKENS)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        pad_token="<|endoftext|>",
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    )
    tokenizer.save_pretrained(folder)


def save_checkpoint(folder, model_type, settings, gains=None):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    ids = {"vocab_size": VOCABULARY_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(model_type, **ids | copy.deepcopy(settings))
    model = AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        gain = next((gain for part, gain in (gains or {}).items() if part in name), 1)
        parameter.data = gain * _lively(name, parameter.data, noise)
    model.save_pretrained(folder)
    save_tokenizer(folder)


def save_encoder(folder, model_type, settings):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
    from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

    tokenizer, special = (
        Tokenizer(models.WordLevel(unk_token="[UNK]")),
        ["[CLS]", "[PAD]", "[SEP]", "[UNK]"],
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator([CORPUS], trainers.WordLevelTrainer(special_tokens=special))
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 64, "vocab_size": VOCABULARY_SIZE, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **sizes | {"pad_token_id": 1} | settings)
    AutoModel.from_config(config).save_pretrained(folder)


def save_multimodal(folder, text_checkpoint, settings):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    text = AutoModelForCausalLM.from_pretrained(text_checkpoint)
    model_type = text.config.model_type.removesuffix("_text")
    settings = copy.deepcopy(settings) | {"tie_word_embeddings": text.config.tie_word_embeddings}
    config = AutoConfig.for_model(model_type, text_config=text.config, **settings)
    model = AutoModelForImageTextToText.from_config(config)
    model.get_decoder().load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder)
    save_tokenizer(folder)


def _lively(name, initial, noise):
    """Default weights make attention nearly uniform, which hides wrong masks and positions."""
    in_a_layer = any(part.isdigit() for part in name.split("."))
    if name.endswith("bias"):
        return 0.2 * noise
    if name.endswith("A_log"):  # a recurrent state that fades slowly
        return noise - 3
    if name.endswith("sinks"):
        return noise + 4
    if initial.ndim == 1:  # a norm, whose initial value (1, or 0 in Gemma) means a gain of one
        if not in_a_layer:
            return initial - 1 + noise  # random signs, or a tied head would echo the last token
        return initial + 0.2 * noise + (0.5 if "q_norm" in name or "k_norm" in name else 0)
    if not in_a_layer:  # embeddings and the head
        return 0.25 * noise
    inputs = initial.shape[0 if ".c_" in name else -1]  # GPT-2 stores its matrices transposed
    sharpens = any(part in name for part in ("q_proj", "k_proj", "qkv_proj", "c_attn"))
    return (1.5 if sharpens else 1) * noise / inputs**0.5
