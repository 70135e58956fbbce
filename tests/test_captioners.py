"""Every family must sample from exactly the policy that it is trained as."""

import string
from types import SimpleNamespace

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from tokenizers.processors import TemplateProcessing
from transformers import BertTokenizer

from vqar_reward import InputError
from vqar_reward.captioning import generation
from vqar_reward.captioning.prompts import CHAT_PROMPT, captioner_inputs, chat_text, space_before_reply
from vqar_reward.data.images import Photo
from vqar_trainers.captioners import adapt, family_of
from vqar_trainers.core.trainer import remove_dropout

FAMILIES = pytest.mark.parametrize("family", tiny.CAPTIONERS)
PHOTOS = [Photo(tiny.picture(seed).resize(size)) for seed, size in enumerate([(48, 32), (32, 32), (64, 64)])]


def draw(captioner):
    return captioner.sample(PHOTOS, 8, 30, 1.5, torch.Generator().manual_seed(0))


@FAMILIES
@pytest.mark.parametrize("prompt", [None, "a photo of"])
@pytest.mark.parametrize("mode", ["eval", "train", "checkpointing", "lora"])
def test_sampled_and_teacher_forced_log_probs_agree(family, prompt, mode):
    model, processor = tiny.make(family)
    if mode == "checkpointing":
        model.activation_checkpointing_enable()
    if mode == "lora":
        targets = family_of(model.config.model_type).lora_targets
        model = get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False))
    remove_dropout(model)
    captioner = adapt(model.train(mode != "eval"), processor, prompt)

    samples = draw(captioner)
    forced, _ = captioner.log_probs(PHOTOS, samples.tokens, 1.5)

    assert len(samples.mask.sum(1).unique()) > 1
    torch.testing.assert_close(forced[samples.mask], samples.log_probs[samples.mask], atol=1e-4, rtol=0)
    forced[samples.mask].sum().backward()
    assert any(weight.grad is not None and weight.grad.any() for weight in model.parameters())


@FAMILIES
def test_greedy_captions_are_those_of_stock_generate(family):
    model, processor = tiny.make(family)
    captioner = adapt(model, processor)
    ours = captioner.sample(PHOTOS, max_length=10)

    stock, _ = tiny.make(family)
    removed = [*captioner._banned_tokens, *range(len(processor.tokenizer), stock.config.get_text_config().vocab_size)]
    for photo, tokens, mask in zip(PHOTOS, ours.tokens, ours.mask, strict=True):
        picture, plain = photo.open(), {"num_beams": 1, "do_sample": False, "repetition_penalty": 1.0}
        if family is tiny.florence2:
            inputs, start, plain["no_repeat_ngram_size"] = processor(picture, "<CAPTION>", return_tensors="pt"), 2, 0
        elif family is tiny.paligemma or processor.chat_template:
            text = "<image>caption en" if family is tiny.paligemma else f"<image> {CHAT_PROMPT} there is"
            text = text.replace("<image>", "<see><image><seen>") if "qwen" in family.__name__ else text
            inputs = processor(text=[text], images=[[picture]], return_tensors="pt")
            inputs.pop("labels", None)
            start = inputs["input_ids"].shape[1]
        else:
            inputs, start = processor(images=picture, return_tensors="pt"), 5 if family is tiny.blip2 else 1
        if family is tiny.blip2:  # The policy also stops at the tokenizer's EOS, which `generate` would write past.
            plain["eos_token_id"] = [stock.config.text_config.eos_token_id, processor.tokenizer.eos_token_id]
        first = stock.generation_config.forced_bos_token_id
        limits = {"max_new_tokens": 10, "suppress_tokens": removed}
        if first is not None:  # Suppressing it would undo the forcing.
            limits |= {"forced_bos_token_id": None, "forced_eos_token_id": None}
            inputs["decoder_input_ids"] = torch.tensor([[stock.generation_config.decoder_start_token_id, first]])
        written = stock.generate(**inputs, **plain, **limits)
        assert tokens[mask].tolist() == written[0, start:].tolist()


@FAMILIES
def test_each_caption_meets_its_own_photo(family):
    captioner = adapt(*tiny.make(family))
    samples = draw(captioner)
    shared, _ = captioner.log_probs(PHOTOS, samples.tokens)
    one_each, _ = captioner.log_probs([photo for photo in PHOTOS for _ in range(8)], samples.tokens)
    swapped, _ = captioner.log_probs(PHOTOS[::-1], samples.tokens)
    torch.testing.assert_close(shared[samples.mask], one_each[samples.mask], atol=1e-4, rtol=0)
    assert (shared - swapped)[samples.mask].abs().max() > 1e-3


@FAMILIES
def test_a_policy_that_favours_special_tokens_never_writes_them(family):
    model, processor = tiny.make(family)
    captioner = adapt(model, processor)
    special = sorted(set(processor.tokenizer.all_special_ids) - set(captioner.stop_tokens))

    def favour(_, __, logits):
        return logits.index_add(-1, torch.tensor(special), torch.full((*logits.shape[:-1], len(special)), 50.0))

    (model.text_decoder if family is tiny.blip else model).get_output_embeddings().register_forward_hook(favour)
    samples = draw(captioner)
    assert not torch.isin(samples.tokens, torch.tensor(special)).any()
    assert samples.log_probs.isfinite().all()


def test_a_layer_is_dropped_for_the_photo_and_the_caption_together():
    model, processor = tiny.make(tiny.blip2)
    tokens = draw(adapt(model, processor)).tokens
    remove_dropout(model)
    model.language_model.get_decoder().layerdrop = 0.5
    captioner = adapt(model.train(), processor)
    outcomes = {round(captioner.log_probs(PHOTOS, tokens)[0][0, 1].item(), 4) for _ in range(40)}
    assert len(outcomes) == 4  # Each of two layers runs or does not.


def test_an_unknown_family_is_named():
    with pytest.raises(InputError, match=r"'bert' models are not supported.*blip"):
        family_of("bert")


def test_a_model_whose_generate_and_forward_disagree_is_refused():
    model, processor = tiny.make(tiny.llava_next)
    adapt(model, processor).check()

    def differ_when_cached(_, inputs, logits):
        return logits.flip(-1) if logits.shape[1] == 1 else logits

    model.lm_head.register_forward_hook(differ_when_cached)
    with pytest.raises(InputError, match="'llava_next' models cannot be tuned: `generate` and `forward` differ"):
        adapt(model, processor).check()


@pytest.mark.parametrize("family", [tiny.blip, tiny.smolvlm])
def test_ended_captions_leave_the_batch(family):
    model, processor = tiny.make(family)
    rows = []
    head = (model.text_decoder if family is tiny.blip else model).get_output_embeddings()
    head.register_forward_hook(lambda *call: rows.append(len(call[2])))
    running = draw(adapt(model, processor)).mask.view(3, 8, -1).sum(1)
    assert rows[1:] == (running.amax(0) * (running > 0).sum(0))[1:].tolist() and rows[-1] < 24


def test_a_template_that_writes_the_start_token_gets_no_second():
    model, processor = tiny.make(tiny.llava)
    words = processor.tokenizer
    words.add_special_tokens({"bos_token": "<bos>"})
    words.backend_tokenizer.post_processor = TemplateProcessing("<bos> $A", None, [("<bos>", words.bos_token_id)])
    for template in (tiny.CHAT_TEMPLATE, f"<bos>{tiny.CHAT_TEMPLATE}"):
        processor.chat_template = template
        assert (
            captioner_inputs(model, processor, [tiny.picture(0)], None).input_ids[0].tolist().count(words.bos_token_id)
            == 1
        )


def test_a_large_photo_is_reduced_for_qwen_unless_all_of_it_is_asked_for(monkeypatch):
    monkeypatch.setattr("vqar_reward.captioning.prompts.MAX_PIXELS", 32**2)
    model, processor = tiny.make(tiny.qwen2_5_vl)
    large = [tiny.picture(0).resize((64, 64))]
    assert [len(captioner_inputs(model, processor, large, None, whole).pixel_values) for whole in (False, True)] == [
        16,
        64,
    ]
    adapt(model, processor)  # TRL calls the processor by itself.
    assert len(processor.image_processor(large, return_tensors="pt").pixel_values) == 16


@pytest.mark.parametrize(
    "caption",
    [
        "a man's lap on a double-decker bus, at 3:30",
        "a sign that says \"don't walk\" by the boys' toys",
        "a sign that says 'stop' (in red) costs $1,000 or 2.5%",
    ],
)
def test_wordpiece_captions_come_out_as_people_write_them(caption):
    characters = [*string.ascii_lowercase, *string.digits]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *characters]
    pieces += [f"##{character}" for character in characters]
    words = BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)})
    processor = SimpleNamespace(tokenizer=words, batch_decode=words.batch_decode)
    assert generation.decode(processor, [words(caption).input_ids]) == [caption]


def test_a_model_that_thinks_is_asked_not_to():
    _, processor = tiny.make(tiny.smolvlm)
    processor.chat_template += "{% if enable_thinking is not false %}<think>{% endif %}"
    assert chat_text(processor, "a photo").endswith("there is")


@pytest.mark.parametrize(("opening", "space"), [("Assistant:", " "), ("Assistant: ", "")])
def test_a_reply_starts_with_the_space_that_its_template_leaves_to_it(opening, space):
    _, processor = tiny.make(tiny.smolvlm)
    turns = "{% for turn in messages %}{{ turn.role | capitalize }}: {{ turn.content[-1].text }}|{% endfor %}"
    processor.chat_template = turns + "{% if add_generation_prompt %}" + opening + "{% endif %}"
    assert space_before_reply(processor) == space


def test_a_forced_first_token_does_not_end_a_captions_log_probability():
    captions, log_probs = generation.generate(*tiny.make(tiny.florence2), PHOTOS[:1], 4, None, do_sample=True)
    assert len(set(log_probs)) >= len(set(captions)) > 1


def test_a_checkpoints_cold_temperature_is_undone_for_sampling():
    model, _ = tiny.make(tiny.qwen2_5_vl)
    model.generation_config.update(temperature=0.1)
    assert generation.sampling_defaults(model)["temperature"] == 1
