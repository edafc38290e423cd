"""Under Trainer, a data-parallel rank may be several processes."""

import numpy as np
import pytest

from beside_tensor_parallelism import run, save_model

pytestmark = [pytest.mark.reproducible, pytest.mark.devices("cpu")]


@pytest.mark.parametrize(
    "kind", ["tensor", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("experts", "context"))]
)
def test_only_the_number_of_data_parallel_ranks_changes(cluster, tmp_path, kind):
    cluster.run(save_model, 0, folder=tmp_path / "start", has_experts=kind == "experts")

    def train(processes, folder, **options):
        habits = kind, str(tmp_path / "start")
        result = cluster.run(run, processes, habits=habits, folder=tmp_path / folder, **options)[0]
        assert not isinstance(result, str), result
        return result

    plain = train(0, "plain", accumulation=4)
    one = train(2, "one", accumulation=4, switch={})
    three = train(6, "three", accumulation=1, switch={"micro_batches": 4})
    if kind == "context":
        two = train(4, "two", accumulation=1, resume=tmp_path / "three", switch={})
    else:
        two = train(4, "two", accumulation=2, switch={})
    np.testing.assert_allclose(one[1], plain[1], rtol=1e-5)
    for name, weight in plain[0].items():
        np.testing.assert_allclose(one[0][name], weight, atol=1e-6, err_msg=name)
        assert one[0][name].tobytes() == three[0][name].tobytes() == two[0][name].tobytes(), name
    assert one[1] == three[1] == two[1]
