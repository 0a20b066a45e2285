import pytest
import torch
from factories import ARCHS, CHANNELS, CONFIG, make_batch, make_model, make_model_inputs
from pydantic import ValidationError
from torch.nn import functional as F

from nbt.models.base import ModelConfig, compute_pointer_log_probs
from nbt.models.factory import ARCHITECTURES, build_model, extend_labels
from nbt.models.layers import SentinelLstm, compute_attention
from nbt.models.lstm import UpDown

CPU = torch.device("cpu")


def run_decoder(network, tokens):
    """Return the encoder's and the decoder's output for `tokens`, repeated for each of the four test inputs."""
    memory = network.encode(make_batch(network, *make_model_inputs()))
    return memory, network(memory, torch.tensor([tokens] * 4), network.init_state(memory))


def test_word_and_slot_probabilities_sum_to_one():
    network = make_model()
    memory, decoded = run_decoder(network, [0, 2])
    used_mask = torch.zeros_like(memory.valid_mask)
    used_mask[0, 1] = True
    pointer_log_probs = compute_pointer_log_probs(decoded.pointer[:, 1], used_mask)
    word_log_probs = pointer_log_probs[:, :1] + network.compute_word_log_probs(decoded.output[:, 1])
    region_probabilities = pointer_log_probs[:, 1:].exp()
    torch.testing.assert_close(word_log_probs.exp().sum(1) + region_probabilities.sum(1), torch.ones(4))
    assert torch.equal(region_probabilities > 0, memory.valid_mask & ~used_mask)


@pytest.mark.parametrize("arch", ARCHS)
def test_incremental_decoding_matches_teacher_forcing(arch):
    network = make_model(arch=arch)
    tokens = [0, 2, network.vocabulary.get_slot_id("puppy", True) if network.has_pointer else 4, 3]
    memory, expected = run_decoder(network, tokens)
    state = network.init_state(memory)
    for step, token in enumerate(tokens):
        output, pointer, state = network(memory, torch.full((4, 1), token), state)
        torch.testing.assert_close(output[:, 0], expected.output[:, step])
        torch.testing.assert_close(pointer[:, 0], expected.pointer[:, step])


def test_decoder_output_depends_on_slot_name_and_plurality():
    network = make_model()

    def compute_output(name, plural):
        _, decoded = run_decoder(network, [0, network.vocabulary.get_slot_id(name, plural)])
        return decoded.output[:, 1]

    assert not torch.allclose(compute_output("dog", False), compute_output("dog", True), atol=1e-3)
    assert not torch.allclose(compute_output("dog", False), compute_output("puppy", False), atol=1e-3)


def test_refine_slots_allows_only_the_names_of_the_label():
    network = make_model()
    _, name_log_probs = network.refine_slots(torch.randn(2, 16), torch.randn(2, 16), torch.tensor([0, 1]))
    assert network.vocabulary.names == ["dog", "puppy", "cat"]
    assert (name_log_probs.exp() > 0).tolist() == [[True, True, False], [False, False, True]]


@pytest.mark.parametrize("arch", ARCHS)
def test_prepare_for_inference_keeps_outputs_and_weights(arch):
    reference = make_model(arch=arch).half().float()
    packed = make_model(arch=arch).half().float().prepare_for_inference(CPU).prepare_for_inference(CPU)
    with torch.inference_mode():
        expected = reference.compute_word_log_probs(run_decoder(reference, [0, 2])[1].output)
        actual = packed.compute_word_log_probs(run_decoder(packed, [0, 2])[1].output)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(packed.state_dict(), reference.state_dict(), atol=0, rtol=0, check_dtype=False)


@pytest.mark.parametrize("arch", ARCHS)
def test_extend_labels_shares_weights_and_leaves_the_original_unchanged(arch):
    network = make_model(arch=arch).prepare_for_inference(CPU)
    extended = extend_labels(network, ["puppy", "cat"])
    assert list(extended.vocabulary.categories) == ["dog", "cat", "puppy"]
    assert list(network.vocabulary.categories) == ["dog", "cat"]
    assert len(network.label_vectors) == len(network.label_name_mask) == 2
    assert torch.equal(extended.label_vectors[2], network.label_vectors[0])
    assert list(map(id, extended.parameters())) == list(map(id, network.parameters()))
    assert extend_labels(network, ["cat"]) is network


def test_registry_entry_is_enough_to_add_an_architecture(monkeypatch):
    class CustomModel(UpDown):
        pass

    settings = CONFIG.model_dump() | {"arch": "custom"}
    with pytest.raises(ValidationError, match="'custom'; choose from nbt, updown, transformer"):
        ModelConfig(**settings)
    monkeypatch.setitem(ARCHITECTURES, "custom", CustomModel)
    template = make_model()
    network = build_model(ModelConfig(**settings), template.vocabulary, template.name_vectors, CHANNELS)
    assert isinstance(network, CustomModel)


@pytest.mark.parametrize("key", ["hidden", "embedding", "attention", "heads", "decoder_layers", "max_words"])
def test_model_config_rejects_oversized_values(key):
    with pytest.raises(ValidationError, match="less than or equal"):
        ModelConfig(**{key: 2**40})


def test_explicit_attention_matches_the_fused_kernel():
    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, 2, 2, 5, 4)
    causal_mask = torch.ones(5, 5, dtype=torch.bool).tril()
    expected = F.scaled_dot_product_attention(queries, keys, values, causal_mask).transpose(1, 2).flatten(2)
    torch.testing.assert_close(compute_attention(queries, keys, values, causal_mask), expected)


def test_sentinel_lstm_matches_torch_and_gates_the_updated_cell():
    torch.manual_seed(0)
    lstm = SentinelLstm(3, 4, has_sentinel=True)
    reference = torch.nn.LSTMCell(3, 4)
    gate_rows = [*range(4, 12), *range(4), *range(12, 16)]  # torch's order is input, forget, candidate, output.
    reference.load_state_dict(
        {
            "weight_ih": lstm.from_input.weight[gate_rows],
            "weight_hh": lstm.from_hidden.weight[gate_rows],
            "bias_ih": lstm.from_input.bias[gate_rows],
            "bias_hh": torch.zeros(16),
        }
    )
    inputs = torch.randn(2, 5, 3)
    hidden, cell = torch.randn(2, 2, 4)
    outputs, _, _ = lstm(inputs, hidden, cell)
    for step in range(5):
        sentinel_gate = (lstm.from_input(inputs[:, step]) + lstm.from_hidden(hidden))[:, 16:].sigmoid()
        hidden, cell = reference(inputs[:, step], (hidden, cell))
        torch.testing.assert_close(outputs[:, step], torch.stack([hidden, sentinel_gate * cell.tanh()], 1))
