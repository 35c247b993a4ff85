"""Fine-tune a small LLaVA on a mix of captions and plain text. One dp rank may have an image where another has none.

torchrun --nproc-per-node 4 examples/vision_language.py --dp 2
"""

import argparse

import torch
import transformers
from torch import Tensor
from torch.utils.data import DataLoader

import tpcompile

IMAGE, PATCHES, COLOURS = 127, 4, 3


def llava() -> transformers.LlavaForConditionalGeneration:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
        text_config=transformers.LlamaConfig(vocab_size=128, use_cache=False, **sizes),
        image_token_index=IMAGE,
        image_seq_length=PATCHES,
        vision_feature_layer=-1,
    )
    return transformers.LlavaForConditionalGeneration(config).train()


def example(number: int) -> dict[str, Tensor]:
    """Every other example is an image with the name of its colour. The rest count upwards."""
    ids = torch.arange(number % 20, number % 20 + 12)[None] + COLOURS
    if number % 2:
        return {"input_ids": ids, "labels": ids}
    image = torch.zeros(1, COLOURS, 8, 8)
    image[:, number % COLOURS], ids[:, :PATCHES], ids[:, PATCHES:] = 1, IMAGE, number % COLOURS
    return {"input_ids": ids, "labels": ids.masked_fill(ids == IMAGE, -100), "pixel_values": image}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dp", type=int, default=2)
    parser.add_argument("--backend", choices=["inductor", "eager"], default="inductor")
    options = parser.parse_args()

    mesh = tpcompile.init_mesh(dp=options.dp)
    model = tpcompile.parallelize(llava(), mesh, backend=options.backend)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    dataset = [example(number) for number in range(41 * options.dp)]
    for step, batch in enumerate(DataLoader(dataset, None, sampler=tpcompile.sampler(dataset, mesh))):
        loss = model(**{name: tensor.to(mesh.device_type) for name, tensor in batch.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 and mesh.get_rank() == 0:
            print(f"step {step:3d}  loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
