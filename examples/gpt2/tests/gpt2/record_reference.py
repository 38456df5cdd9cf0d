"""Prints the greedy tokens that Hugging Face transformers gives for a model.

python record_reference.py distilbert/distilgpt2 > reference.json
"""

import json
import sys

import torch
import transformers

MAX_TOKENS = 24
PROMPTS = [
    "The quickest way across the river is",
    "In 1969, engineers at a small laboratory discovered that",
    "東京の天気は",
]


def main(name: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    lines = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        output = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)
        tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
        text = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        case = {"prompt": prompt, "tokens": tokens, "text": text}
        lines.append(json.dumps(case, ensure_ascii=False))
    print(f'{{"model": "{name}", "transformers": "{transformers.__version__}",')
    print(f'"max_tokens": {MAX_TOKENS}, "cases": [')
    print(",\n".join(lines))
    print("]}")


if __name__ == "__main__":
    main(sys.argv[1])
