import pytest

from scripts import having_imported


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: leave it out of CI")


@pytest.fixture(scope="session")
def output_of():
    modules = "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer", "transformers.models.llama.modeling_llama"
    with having_imported(*modules, "lightning") as run:
        yield run
