import pytest

from sba_core.training.rates import full_rate, model_width, rate_at
from sba_core.training.settings import Settings

SDXL_WIDTH = 1280


@pytest.mark.parametrize(
    "decay, expected",
    [("cosine", [0.5, 0.206]), ("linear", [0.5, 0.3]), ("none", [1, 1])],
)
def test_the_rate_rises_through_the_warm_up_and_then_decays(decay, expected):
    settings = Settings(steps=1000, warmup=0.01, decay=decay)
    rates = [rate_at(step, settings) for step in (0, 4, 9, 500, 700)]
    assert rates == pytest.approx([0.1, 0.5, 1, *expected], rel=0.01)
    assert rate_at(999, settings) > 0


def test_the_default_rate_is_what_the_tooltip_says_and_a_given_one_is_kept(denoiser):
    assert model_width(denoiser.linears) == 128
    assert full_rate(Settings(steps=500), SDXL_WIDTH, 8) == pytest.approx(1e-3)
    assert full_rate(Settings(steps=500), SDXL_WIDTH // 16, 8) == pytest.approx(8e-3)
    assert full_rate(Settings(steps=2000), SDXL_WIDTH, 128) == pytest.approx(1e-3 / 4)
    assert full_rate(Settings(steps=0), 64, 8) == full_rate(Settings(steps=100), 64, 8)
    assert full_rate(Settings(steps=9, optimizer="adamw"), SDXL_WIDTH, 32) == pytest.approx(4e-4)
    assert full_rate(Settings(steps=9, lr=0.25), SDXL_WIDTH, 32) == 0.25
