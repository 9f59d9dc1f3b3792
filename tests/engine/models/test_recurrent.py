import pytest
import torch

from alh.engine.models.delta_net import delta_rule
from alh.engine.models.recurrent import scan


@pytest.mark.parametrize("tokens", [1, 2, 3, 8, 37])
def test_scan_gives_the_states_of_a_plain_loop(tokens):
    torch.manual_seed(tokens)
    decay, drive, initial = torch.rand(2, tokens, 5) ** 0.1, torch.randn(2, tokens, 5), torch.randn(2, 5)
    for start in (None, initial):
        states = [torch.zeros(2, 5) if start is None else start]
        for token in range(tokens):
            states.append(decay[:, token] * states[-1] + drive[:, token])
        torch.testing.assert_close(scan(decay, drive, start), torch.stack(states[1:], 1))


def test_the_delta_rule_in_chunks_equals_one_token_at_a_time():
    torch.manual_seed(0)
    queries, keys, values = torch.nn.functional.normalize(torch.randn(3, 2, 300, 8), dim=-1)
    rates, log_decays, state = torch.rand(2, 300), -torch.rand(2, 300) / 20, torch.randn(2, 8, 8)
    outputs, state_after = delta_rule(queries, keys, values, rates, log_decays, state)
    for at in range(300):
        state = state * log_decays[:, at, None, None].exp()
        update = rates[:, at, None, None] * (values[:, at, None] - keys[:, at, None] @ state)
        state = state + keys[:, at, :, None] * update
        torch.testing.assert_close(state_after(at), state)
        torch.testing.assert_close(outputs[:, at, None], queries[:, at, None] @ state)
