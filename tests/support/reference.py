"""What transformers computes, in f32 and with eager attention (SDPA skips soft-capping)."""


def reference_model(checkpoint, **config_overrides):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=torch.float32, attn_implementation="eager", **config_overrides
    )


def reference_logits(checkpoint, token_ids, **config_overrides):
    """[tokens, vocabulary], from one pass over all the tokens."""
    import torch

    model = reference_model(checkpoint, **config_overrides)
    with torch.no_grad():
        return model(torch.tensor([list(token_ids)])).logits[0].numpy()
