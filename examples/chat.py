"""An ordinary transformers script that asks for FlashAttention 2. Its arguments are the prompt."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

prompt = " ".join(sys.argv[1:]) or "What is the capital of France, and what is it known for?"
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(
    MODEL, dtype=torch.float32, attn_implementation="flash_attention_2"
)

inputs = tokenizer.apply_chat_template(
    [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt", return_dict=True
)
tokens = model.generate(**inputs, max_new_tokens=64, do_sample=False)
print(f"> {prompt}")
print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
