"""Prints, for the toolkits' own networks, which matrices `group_for_muon` gives to AdamW."""

import json
import warnings
from collections import defaultdict

import mindcv
import mindspore as ms
import transformers
from mindone import transformers as models

import ms_optim

ms.mint.arange = ms.ops.arange  # It has no kernel on CPU.
SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
NETWORKS = {
    **{
        name: lambda name=name: mindcv.create_model(name)
        for name in ("resnet18", "mobilenet_v2_035_224")
    },
    "vit": lambda: mindcv.models.vit.VisionTransformer(32, 8, embed_dim=32, depth=2, num_heads=4),
    "googlenet": lambda: mindcv.create_model("googlenet", aux_logits=True),
    "gpt2": lambda: models.GPT2LMHeadModel(transformers.GPT2Config(**SIZES)),
    "llama": lambda: models.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, intermediate_size=48)
    ),
    "bert": lambda: models.BertForSequenceClassification(
        transformers.BertConfig(**SIZES, intermediate_size=48)
    ),
}

found = {}
for name, build in NETWORKS.items():
    network, found[name] = build(), defaultdict(list)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for group in ms_optim.group_for_muon(network)[:-1]:
            found[name][group["name"]] += [each.name for each in group["params"]]
print(json.dumps(found))
