"""From a prompt and its options to a reply: sampling, drafts and the generation loop."""
