import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from rcnn.model.bfloat16 import FrozenBfloat16, attention_by_head


@pytest.fixture(autouse=True, scope="module")
def seeded():
    torch.manual_seed(0)


@given(st.integers(1, 2), st.integers(1, 3), st.sampled_from([1, 7, 1030]), st.integers(1, 9))
def test_attention_by_head_is_torchs(images, heads, queries, keys):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(images, heads, n, 8, generator=generator) for n in (queries, keys, keys))
    torch.testing.assert_close(attention_by_head(q, k + 3, v), F.scaled_dot_product_attention(q, k + 3, v))


@pytest.mark.parametrize(
    "options", [{"is_causal": True}, {"scale": 2.0}, {"attn_mask": torch.eye(5, dtype=torch.bool)}]
)
def test_attention_keeps_its_options(options):
    q, k, v = torch.randn(3, 1, 2, 5, 8, generator=torch.Generator().manual_seed(0))
    with FrozenBfloat16():
        found = F.scaled_dot_product_attention(q, k, v, **options)
    torch.testing.assert_close(found, F.scaled_dot_product_attention(q, k, v, **options))


def test_rounded_weights_follow_newly_loaded_ones():
    layer, features = torch.nn.Linear(8, 4).requires_grad_(False), torch.randn(3, 8)
    for _ in range(2):
        layer.load_state_dict(torch.nn.Linear(8, 4).state_dict())
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            expected = layer(features)
            with FrozenBfloat16():
                assert torch.equal(layer(features), expected)
    assert layer.weight.dtype == torch.float32


@torch.inference_mode()
def test_weights_may_be_made_in_inference_mode():
    layer, features = torch.nn.Linear(8, 4).requires_grad_(False), torch.randn(3, 8)
    with torch.autocast("cpu", torch.bfloat16):
        expected = layer(features)
        with FrozenBfloat16():
            assert torch.equal(layer(features), expected)


@pytest.mark.parametrize(("queries", "keys"), [((1, 4), (1, 1)), ((3, 2), (3, 2)), ((1,), (1,)), ((1, 2), (1, 2))])
def test_attention_takes_shared_keys_and_windows(queries, keys):
    q, k, v = (torch.randn(*leading, 5, 8) for leading in (queries, keys, keys))
    with FrozenBfloat16():
        found = F.scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(found, F.scaled_dot_product_attention(q, k, v))
