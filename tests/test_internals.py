"""One test for each private API in `vqar_reward.internals`. A failure here means that a library has changed it."""

import inspect
from unittest import mock

import pytest
import tiny
import torch
import transformers
import trl
from test_ppo import trainer_for
from trl.trainer.utils import add_fused_lm_head

from vqar_reward import VQARReward, internals
from vqar_trainers.objectives import trl_blip


def test_torch_still_casts_through_apply(reward):
    assert {weight.dtype for weight in torch.nn.Sequential(reward).half().parameters()} == {torch.float32}


def test_transformers_still_initialises_through_init_weights(reward):
    assert VQARReward(reward.config).form.fault.bias.any()  # Its own initialisation sets a bias to zero.


def test_training_arguments_still_keep_their_gpu_count_in_n_gpu(tmp_path):
    args = transformers.TrainingArguments(tmp_path, use_cpu=True)
    args._n_gpu = 4
    assert args.n_gpu == 4
    internals.use_one_gpu(args)
    assert args.n_gpu == 1


def test_trainer_can_still_save_without_pushing_and_load_without_training(tmp_path):
    trained, fresh = trainer_for(tmp_path), trainer_for(tmp_path)
    torch.nn.init.ones_(trained.model.text_decoder.cls.predictions.transform.dense.bias)
    trained.args.push_to_hub, trained.push_to_hub = True, mock.Mock()
    internals.save_without_pushing(trained, str(tmp_path / "saved"))
    trained.push_to_hub.assert_not_called()
    internals.load_weights(fresh, str(tmp_path / "saved"))
    torch.testing.assert_close(fresh.model.state_dict(), trained.model.state_dict())


def test_trl_still_reads_blip_through_base_model_and_the_output_embeddings():
    (model, processor), (stock, _) = tiny.make(tiny.blip), tiny.make(tiny.blip)
    internals.become(model, trl_blip.BlipForConditionalGeneration)
    add_fused_lm_head(model)
    tokens = torch.tensor([[model.config.text_config.bos_token_id, 7, 9, 3]])
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    inputs |= processor(tiny.picture(0), return_tensors="pt")
    expected = stock(**inputs).logits[0, :-1].log_softmax(-1)[range(3), tokens[0, 1:]]
    torch.testing.assert_close(model(**inputs, labels=tokens, fused_lm_head=True).log_probs[0], expected)


@pytest.mark.parametrize("name", ["GRPOTrainer", "RLOOTrainer"])
def test_trl_still_shards_its_reference_through_prepare_fsdp(name):
    trainer_class, shard = getattr(trl, name), mock.Mock()
    module = inspect.getmodule(trainer_class)
    assert "prepare_fsdp(self.ref_model, self.accelerator)" in inspect.getsource(trainer_class.__init__)
    with internals.sharding_reference_by(type("Subclass", (trainer_class,), {}), shard):
        assert module.prepare_fsdp is shard
    assert module.prepare_fsdp is not shard


def test_only_a_stock_model_becomes_its_subclass():
    with pytest.raises(TypeError, match="Expected a stock"):
        internals.become(tiny.make(tiny.git)[0], trl_blip.BlipForConditionalGeneration)


def test_a_model_that_was_entered_runs_without_its_hooks():
    model, calls = torch.nn.Linear(1, 1), []
    model.register_forward_pre_hook(lambda *_: calls.append("before"))
    model.register_forward_hook(lambda *_: calls.append("after"))
    with internals.already_entered(model):
        model(torch.ones(1))
    model(torch.ones(1))
    assert calls == ["before", "after"]
