"""Quantizes distilbert/distilgpt2 to int4 in one line, generates text, and measures what the quantizing cost.

pip install torch transformers
python examples/distilgpt2_generate.py [MODEL_FOLDER]
"""

import copy
import sys
from pydoc_data.topics import topics

import torch
import transformers

import unigemm.torch

MODEL = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEXT = " ".join(topics["objects"].split())  # a chapter of Python's own manual, which every installation has

torch.set_grad_enabled(False)
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).to(DEVICE).eval()
tokens = tokenizer(TEXT, return_tensors="pt", truncation=True, max_length=512).input_ids.to(DEVICE)
plain = copy.deepcopy(model)
before = plain(tokens, labels=tokens).loss.exp()

names = unigemm.torch.quantize_(model, "int4", block=(32, 1))

after = model(tokens, labels=tokens)
print(f"{len(names)} layers on {DEVICE}: perplexity {before:.1f} before, {after.loss.exp():.1f} after")
for name in names:
    plain.get_submodule(name).weight.copy_(model.get_submodule(name).weight.dequantize())
expected = plain(tokens).logits
error = (after.logits - expected).norm() / expected.norm()
print(f"the logits differ by {error:.1e} from those of the same model with dequantized weights")
prompt = tokenizer("A matrix product is", return_tensors="pt").to(DEVICE)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=16, pad_token_id=tokenizer.eos_token_id)[0]))
sys.exit(0 if error < 1e-4 else 1)
