import pytest
import torch
from attention_cases import written_out
from harness import DTYPES, check, equal, randn
from hypothesis import given
from hypothesis import strategies as st
from specs import cached

from rooftile.ops.attention.launches import Scoring
from rooftile.ops.decoding.op import decode

pytestmark = pytest.mark.usefixtures("backend")


def check_decoding(
    lengths, samples, step, heads=(4, 2), channels=(16, 16), dtype=torch.float32, sinks=False, **options
):
    """Every third row has ended. The others must equal the last query of attention over the whole row."""
    (q, k, v), cache, places = cached(lengths, samples, step, heads, channels, dtype, step + 2)
    places.live[2::3] = False
    window, softcap = options.get("window"), options.get("softcap")

    def ours(q, k, v, keys, values, sinks=None):
        pools = keys.clone(), values.clone()
        output = decode((q, k, v), pools, sinks, places, window, Scoring(0.3, softcap))
        written = places.rows[places.live, 2] + step
        for pool, before, new in zip(pools, (keys, values), (k, v), strict=True):
            equal(pool, before.index_copy(0, written, new[places.live]), equal_nan=True)
        return output

    def theirs(q, k, v, keys, values, sinks=None):
        outputs = []
        for row, (start, length, own) in enumerate(places.rows.tolist()):
            seen = [
                torch.cat([x[start : start + length], x[own : own + step], new[row, None]])
                for x, new in ((keys, k), (values, v))
            ]
            whole = (x.transpose(0, 1)[None] for x in (q[row].expand(len(seen[0]), -1, -1), *seen))
            outputs.append(written_out(*whole, sinks, scale=0.3, **options)[0, :, -1] * places.live[row])
        return torch.stack(outputs)

    inputs = {"q": q, "k": k, "v": v, "keys": cache[0], "values": cache[1]}
    inputs |= {"sinks": randn(heads[0], dtype=dtype) + 1} if sinks else {}
    check(ours, theirs, inputs, frozen=inputs)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("window", [None, 1, 5, 60])
@pytest.mark.parametrize(("softcap", "sinks"), [(None, False), (1.5, True)])
@pytest.mark.parametrize("step", [0, 9])
def test_every_combination(dtype, window, softcap, sinks, step):
    check_decoding([70, 1], 2, step, dtype=dtype, sinks=sinks, window=window, softcap=softcap)


@given(
    lengths=st.lists(st.integers(1, 80), min_size=1, max_size=2),
    samples=st.sampled_from([1, 3, 9]),
    step=st.integers(0, 70),
    heads=st.sampled_from([(1, 1), (3, 1), (2, 2)]),
    window=st.none() | st.integers(1, 99),
)
def test_any_shape(lengths, samples, step, heads, window):
    check_decoding(lengths, samples, step, heads, window=window)


@pytest.mark.parametrize(
    ("heads", "channels"), [((18, 1), (3, 5)), ((2, 1), (192, 128)), ((4, 1), (512, 512))], ids=str
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.thin
def test_head_sizes(heads, channels, dtype):
    check_decoding([20], 2, 3, heads, channels, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "channels"), [((16, 8), 128), ((28, 4), 128), ((64, 8), 64), ((4, 1), 256)], ids=str)
@pytest.mark.parametrize("window", [None, 512])
def test_real_sizes(heads, channels, window):
    check_decoding([900, 333], 9, 300, heads, (channels, channels), torch.bfloat16, window=window)
