"""Two ranks under torchrun, which share one device. Run as a script, this file is a rank."""

import json
import logging
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import aimdo
from support.cards import open_card
from support.models import MIB, run_python, stack
from support.training import shrink


def train(model, device, loss_of):
    trained = [each for each in model.parameters() if each.requires_grad]
    optimiser, losses = torch.optim.AdamW(trained), []
    for step in range(3):
        loss = loss_of(model, torch.tensor([[5, 6, step, dist.get_rank()]], device=device))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses, trained


def lora(folder):
    import peft
    from transformers import AutoModelForCausalLM

    def tuned(base):
        torch.manual_seed(0)
        base.gradient_checkpointing_enable({"use_reentrant": False})
        model = peft.get_peft_model(base, peft.LoraConfig(r=32, target_modules=["q_proj"]))
        wrapped = DistributedDataParallel(model.train())
        return torch.cat(
            [each.flatten() for each in train(wrapped, base.device, language_loss)[1]]
        ).double()

    model = aimdo.load(AutoModelForCausalLM, folder)
    expected, ours = (
        tuned(AutoModelForCausalLM.from_pretrained(folder).to(model.device)),
        tuned(model),
    )
    weights = [each._weight for each in model.parameters() if hasattr(each, "_weight")]
    return {
        "equal": torch.equal(ours, expected),
        "sum": ours.sum().item(),
        "in_file": sum(each.size for each in weights if not (each.is_in_ram or each.shared)),
        "weights": aimdo.stats(model).weight_bytes,
    }


def whole_model(device):
    """With too little room for its state, where the device can be made that small."""

    def tuned(model):
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=bool(dist.get_rank()))
        return torch.cat(
            [each.clone().flatten() for each in train(wrapped, device, square_loss)[1]]
        )

    expected, card = tuned(layers(depth=12).to(device)), open_card()
    model = aimdo.offload(layers(depth=12))
    if is_small := card.can_be_crowded and device.type == "cpu":
        shrink(card, 24)
    with card.counting_tensors():
        is_equal = torch.equal(tuned(model), expected)
    card.reset()
    return is_equal and (not is_small or card.context.spilling.transfers.moved_bytes > 0)


def language_loss(model, tokens):
    return model(tokens, labels=tokens).loss


def square_loss(model, tokens):
    return model(tokens.float().repeat(1, 128)).square().sum()


def layers(seed=0, depth=4):
    model = stack(depth)
    torch.manual_seed(seed)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.04)
    return model


def unequal_ranks(device):
    """Only the second is offloaded, and it starts with other weights."""
    model = aimdo.offload(layers(1)) if dist.get_rank() else layers().to(device)
    DistributedDataParallel(model)
    return all(map(torch.equal, model.parameters(), layers().to(device).parameters()))


def sharded(device):
    wrap = partial(FullyShardedDataParallel, device_id=device, use_orig_params=True)
    found = {}
    for name, shard in {"fully_shard": fully_shard, "wrapper": wrap}.items():
        expected = train(shard(layers().to(device)), device, square_loss)[0]
        ours = train(shard(aimdo.offload(layers())), device, square_loss)[0]
        try:
            later = train(aimdo.offload(shard(layers().to(device))), device, square_loss)[0]
            found[name] = [ours == expected, later == expected]
        except aimdo.UsageError as error:
            found[name] = [ours == expected, str(error)]
    return found


def run_rank(folder):
    dist.init_process_group("gloo")
    path = Path(folder, f"rank{dist.get_rank()}")
    logging.getLogger("aimdo").addHandler(logging.FileHandler(path.with_suffix(".log")))
    aimdo.configure(vram_limit="8MiB")
    device = aimdo.offload(layers())[0].weight.device
    found = {"lora": lora(folder), "unequal": unequal_ranks(device), "sharded": sharded(device)}
    found["whole"] = whole_model(device)
    found["log"] = path.with_suffix(".log").read_text()
    path.write_text(json.dumps(found))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    from formats import wide_llama

    folder = tmp_path_factory.mktemp("ranks")
    wide_llama().save_pretrained(folder)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    result = run_python(*launch, "--nproc-per-node", "2", __file__, folder, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stderr
    return [json.loads((folder / f"rank{rank}").read_text()) for rank in "01"]


@pytest.mark.slow
def test_ranks_train_alike_and_keep_the_base_in_its_file(ranks):
    first, second = (each["lora"] for each in ranks)
    assert first == second
    assert first["equal"]
    assert first["in_file"] == first["weights"] > 16 * MIB


@pytest.mark.slow
def test_ranks_train_a_whole_model_to_the_plain_weights(ranks):
    assert [each["whole"] for each in ranks] == [True, True]


@pytest.mark.slow
def test_rank_with_other_weights_gets_the_first_ones(ranks):
    assert ranks[1]["unequal"]


@pytest.mark.slow
def test_fsdp_takes_the_weights_over_and_says_so(ranks):
    for rank in ranks:
        assert rank["sharded"]["fully_shard"] == [True, True]
        is_equal, refusal = rank["sharded"]["wrapper"]
        assert is_equal
        assert "use DistributedDataParallel" in refusal
        assert rank["log"].count("weights that FSDP shards are not offloaded") == 1


if __name__ == "__main__":
    run_rank(sys.argv[1])
