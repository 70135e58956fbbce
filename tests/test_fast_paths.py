"""Each shortcut against the plain `transformers` forward pass."""

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from vqar_reward.captioning.prompts import CHAT_PROMPT
from vqar_reward.data.images import Photo
from vqar_reward.frozen import siglip_layers
from vqar_reward.frozen.unpadded import Unpadded
from vqar_trainers.captioners import adapt
from vqar_trainers.captioners.prefix_tree import prefix_tree
from vqar_trainers.core.trainer import remove_dropout

# Twins, shared beginnings, a caption that starts another, an empty one, and one that the length limit cuts.
CAPTIONS = [
    ["a dog runs", "a dog runs", "a dog", "the dog runs"],
    ["", "a red cat sits on the grass in the snow", "a red bird", "a dog runs"],
]


def plain_logits(family, model, processor, picture, tokens):
    """One caption alone, through the model's own `forward`."""
    if family is tiny.blip:
        inputs = processor(picture, "a photo of", return_tensors="pt")
        prompt = [model.config.text_config.bos_token_id, *inputs.pop("input_ids")[0, 1:-1].tolist()]
    else:
        inputs = processor(text=[f"<image> {CHAT_PROMPT} there is"], images=[[picture]], return_tensors="pt")
        prompt = inputs.pop("input_ids")[0].tolist()
    output = model(pixel_values=inputs["pixel_values"], input_ids=torch.tensor([prompt + tokens]), use_cache=False)
    return output.logits[0, len(prompt) - 1 : -1]


@pytest.mark.parametrize("family", [tiny.blip, tiny.smolvlm])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_log_probs_and_gradients_are_those_of_the_plain_forward_pass(family, checkpointing):
    (model, processor), (stock, _) = tiny.make(family), tiny.make(family)
    remove_dropout(model)
    if checkpointing:
        model.activation_checkpointing_enable()
    captioner = adapt(model.train(), processor, "a photo of" if family is tiny.blip else None)
    pictures = [tiny.picture(seed) for seed in range(2)]
    tokens, mask = captioner.tokenize([caption for group in CAPTIONS for caption in group], 8)

    fast = captioner.log_probs(list(map(Photo, pictures)), tokens)[0][mask]
    plain = []
    for row, kept in enumerate(mask):
        written = tokens[row, kept].tolist()
        logits = plain_logits(family, stock, processor, pictures[row // 4], written)
        plain.append(captioner._policy(logits, 1.0)[range(len(written)), written])
    plain = torch.cat(plain)

    torch.testing.assert_close(fast, plain, atol=1e-5, rtol=0)
    advantages = torch.randn(len(fast))
    (advantages @ fast).backward()
    (advantages @ plain).backward()
    gradients = [{name: weight.grad for name, weight in each.named_parameters()} for each in (model, stock)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@given(st.lists(st.integers(0, 2), min_size=24, max_size=24))
def test_a_tree_holds_each_needed_prefix_once_and_a_node_sees_just_that(values):
    tokens = torch.tensor(values).view(2, 3, 4)
    tokens[..., 0] = 9  # The start token; 0 stops a caption.
    needed = (tokens != 0).cumprod(2).bool()
    tree = prefix_tree(tokens, needed)

    prefixes = [set(), set()]
    for photo, caption, place in needed.nonzero().tolist():
        prefix, seen = tokens[photo, caption, : place + 1].tolist(), tree.mask[photo, tree.nodes[photo, caption, place]]
        assert tree.tokens[photo, seen].tolist() == prefix
        assert tree.positions[photo, seen].tolist() == [*range(place + 1)]
        prefixes[photo].add(tuple(prefix))
    assert tree.tokens.shape[1] == max(map(len, prefixes))
    assert tree.mask.any(2).all()  # A node that saw nothing would make its softmax NaN.


@torch.no_grad()
def test_the_towers_give_stock_siglips_vectors():
    model, _ = tiny.make(tiny.siglip)
    pixels, tokens = torch.randn(5, 3, 32, 32), torch.randint(20, (5, 16))  # More rows than one block of GELU.
    vision, text = model.vision_model, model.text_model
    torch.testing.assert_close(siglip_layers.photo_vectors(vision, pixels), vision(pixels).pooler_output)
    torch.testing.assert_close(siglip_layers.text_vectors(text, tokens), text(tokens).pooler_output)


@torch.no_grad()
def test_skipping_positions_is_the_stock_tower_with_their_keys_and_values_replaced():
    tower = tiny.make(tiny.siglip)[0].text_model
    tokens, lengths = torch.randint(20, (3, 16)), [2, 15, 7]
    wakes = torch.cat([torch.randint(1, 17, [15]), torch.tensor([0])])
    unpadded = Unpadded(wakes, torch.randn(1, 2, 16, 32))
    found = unpadded.text_vectors(tower, tokens, lengths)

    awake = torch.tensor([[wake <= length for wake in wakes] for length in lengths])[..., None]
    attention = tower.encoder.layers[1].self_attn
    for projection, resting in zip((attention.k_proj, attention.v_proj), unpadded.stand_ins[0], strict=True):
        projection.register_forward_hook(lambda _, __, output, resting=resting: output.where(awake, resting))
    assert not awake.all()
    torch.testing.assert_close(found, tower(tokens).pooler_output)
