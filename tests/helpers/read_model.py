"""Prints what transformers makes of each model folder. It runs under other releases too, so it imports none of ours."""

import json
import sys

import torch
import transformers

TOKENS = list(range(20, 220))


def read(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    asked = [{"role": "user", "content": "Say yes."}]
    text = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
    prompt = tokenizer(text, add_special_tokens=False).input_ids
    with torch.no_grad():
        logprobs = model(torch.tensor([TOKENS])).logits[0, :-1].log_softmax(-1)
    reply = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, len(prompt) :]
    return {
        "release": transformers.__version__,
        "config": {key: str(value) for key, value in model.config.to_dict().items() if key != "_name_or_path"},
        "tokenizer": [type(tokenizer).__name__, tokenizer.special_tokens_map, prompt],
        "keys": {kind: sorted(info[kind]) for kind in ("missing_keys", "unexpected_keys")},
        "logprobs": logprobs[range(len(TOKENS) - 1), TOKENS[1:]].tolist(),
        "reply": reply.tolist(),
    }


if __name__ == "__main__":
    for each in sys.argv[1:]:
        print(json.dumps(read(each)))
